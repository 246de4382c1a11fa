/* Stands in for libcuda, so that Mosaic GPU produces machine code on a host without a GPU.
   It has two devices of a chosen architecture, remembers the last launch, and runs nothing. */
enum { MAJOR_ATTRIBUTE = 75, MINOR_ATTRIBUTE = 76 };

struct launch {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
};

struct launch last_launch;
long first_argument, loaded_on, launched_on;
int architecture = 90;
static __thread int device;

void set_device(int index) { device = index; }
int get_device(void) { return device; }

int cuInit(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuCtxGetDevice(int *index) { *index = device; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "the driver is a stub"; return 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == MAJOR_ATTRIBUTE ? architecture / 10 : attribute == MINOR_ATTRIBUTE ? architecture % 10 : 0;
  return 0;
}

/* A handle is the device that was current at the load, plus one. */
int cuModuleLoadData(long *module) { *module = device + 1; return 0; }
int cuModuleGetFunction(long *function, long module) { *function = module; return 0; }

int cuLaunchKernelEx(const struct launch *launch, long function, long **arguments) {
  last_launch = *launch;
  first_argument = *arguments[0], loaded_on = function - 1, launched_on = device;
  return 0;
}
