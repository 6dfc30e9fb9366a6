/* A stand-in for libnvidia-ml.so.1. A GPU is a file in $STAND_IN_GPUS, named by its UUID, that holds:
   clock, reason bits, temperature, milliwatts, uncorrected errors. Like an old driver, it lacks the newer calls. */
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { OK = 0, NOT_SUPPORTED = 3, NOT_FOUND = 6, GPU_IS_LOST = 15 };

static int field(const char *gpu, int index, unsigned long long *value) {
    FILE *file = fopen(gpu, "r");
    int is_read = file != NULL;
    for (int n = 0; is_read && n <= index; n++) is_read = fscanf(file, "%llu", value) == 1;
    if (file) fclose(file);
    return is_read ? OK : GPU_IS_LOST;
}

static int narrow(const char *gpu, int index, unsigned *value) {
    unsigned long long wide = 0;
    int status = field(gpu, index, &wide);
    *value = wide;
    return status;
}

int nvmlInitWithFlags(unsigned flags) { return OK; }
const char *nvmlErrorString(int status) { return "an error of the stand-in"; }

int nvmlDeviceGetHandleByUUID(const char *uuid, char **gpu) {
    snprintf(*gpu = malloc(4096), 4096, "%s/%s", getenv("STAND_IN_GPUS"), uuid);
    return access(*gpu, R_OK) ? NOT_FOUND : OK;
}

int nvmlDeviceGetClockInfo(char *gpu, int kind, unsigned *mhz) { return kind == 1 ? narrow(gpu, 0, mhz) : NOT_SUPPORTED; }
int nvmlDeviceGetMaxClockInfo(char *gpu, int kind, unsigned *mhz) { return *mhz = 1980, OK; }
int nvmlDeviceGetCurrentClocksThrottleReasons(char *gpu, unsigned long long *bits) { return field(gpu, 1, bits); }
int nvmlDeviceGetTemperature(char *gpu, int sensor, unsigned *celsius) { return narrow(gpu, 2, celsius); }
int nvmlDeviceGetPowerUsage(char *gpu, unsigned *milliwatts) { return narrow(gpu, 3, milliwatts); }

int nvmlDeviceGetTotalEccErrors(char *gpu, int is_uncorrected, int counter, unsigned long long *count) {
    return is_uncorrected ? field(gpu, 4, count) : NOT_SUPPORTED;
}
