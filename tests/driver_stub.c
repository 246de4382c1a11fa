/* Stands in for libcuda, so that Mosaic GPU produces machine code on a host without a GPU.
   It has two devices of a chosen architecture, remembers the last launch, and runs nothing. */
enum { MAJOR_ATTRIBUTE = 75, MINOR_ATTRIBUTE = 76 };

struct launch {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
};

struct launch last_launch;
long first_argument, loaded_on, launched_on, descriptors;
/* A test may change these. */
int architecture = 90, version = 13000, cluster_limit = 16, load_status, launch_status;
static __thread int device;

void set_device(int index) { device = index; }
int get_device(void) { return device; }

int cuInit(void) { return 0; }
int cuFuncSetAttribute(void) { return 0; }
int cuFuncGetAttribute(int *value) { *value = 0; return 0; }
int cuDriverGetVersion(int *value) { *value = version; return 0; }
int cuDeviceGet(int *handle, int index) { *handle = index; return 0; }
int cuDevicePrimaryCtxRetain(void) { return 0; }
int cuDevicePrimaryCtxRelease_v2(void) { return 0; }
int cuCtxPushCurrent_v2(void) { return 0; }
int cuCtxPopCurrent_v2(void) { return 0; }
int cuCtxGetDevice(int *index) { *index = device; return 0; }
int cuGetErrorName(int error, const char **text) { *text = "STUB"; return 0; }
int cuGetErrorString(int error, const char **text) { *text = "the driver is a stub"; return 0; }

int cuDeviceGetAttribute(int *value, int attribute) {
  *value = attribute == MAJOR_ATTRIBUTE ? architecture / 10 : attribute == MINOR_ATTRIBUTE ? architecture % 10 : 0;
  return 0;
}

int cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks) { *blocks = 1; return 0; }
int cuOccupancyMaxPotentialClusterSize(int *size) { *size = cluster_limit; return 0; }
int cuOccupancyMaxActiveClusters(int *clusters, long function, const struct launch *launch) {
  *clusters = launch->grid[0] <= cluster_limit;
  return 0;
}

int cuTensorMapEncodeTiled(void) { descriptors++; return 0; }

/* A handle is the device that was current at the load, plus one. */
int cuModuleLoadData(long *module) { *module = device + 1; return load_status; }
int cuModuleGetFunction(long *function, long module) { *function = module; return 0; }

int cuLaunchKernelEx(const struct launch *launch, long function, long **arguments) {
  last_launch = *launch;
  first_argument = *arguments[0], loaded_on = function - 1, launched_on = device;
  return launch_status;
}
