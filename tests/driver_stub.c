/* Stands in for libcuda, so that Mosaic GPU produces machine code on a host without a GPU.
   It reports a Hopper device, remembers the last launch, and runs nothing. */
enum { MAJOR_ATTRIBUTE = 75 };

struct launch {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
};

struct launch last_launch;

int cuInit(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuDriverGetVersion(int *version) { *version = 13000; return 0; }
int cuCtxGetDevice(int *device) { *device = 0; return 0; }
int cuDeviceGetAttribute(int *value, int attribute) { *value = attribute == MAJOR_ATTRIBUTE ? 9 : 0; return 0; }
int cuModuleLoadData(void **module) { *module = &last_launch; return 0; }
int cuModuleGetFunction(void **function) { *function = &last_launch; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "the driver is a stub"; return 0; }
int cuLaunchKernelEx(const struct launch *launch) { last_launch = *launch; return 0; }
