// empty_kernels DEVICE LAUNCHES BATCH FILE EVENTS [WITH_ARGUMENTS]: waits after each batch, and
// writes the seconds to FILE.
#include <CL/cl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

// Without an event nothing can be profiled, and NVIDIA then skips the work of it.
static int asks_for_events;
static cl_mem arguments[2];  // if there are any, they are set before each launch

static cl_device_id device_named(const char *wanted)
{
    cl_platform_id platforms[16];
    cl_uint count = 0;
    clGetPlatformIDs(16, platforms, &count);
    for (cl_uint i = 0; i < count; i++) {
        cl_device_id device;
        char name[256] = "";
        if (!clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL))
            clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
        if (!strncmp(name, wanted, strlen(wanted)))
            return device;
    }
    fprintf(stderr, "No driver that this program can load has %s.\n", wanted);
    exit(1);
}

static double seconds_for(cl_command_queue queue, cl_kernel kernel, int launches, int batch)
{
    struct timespec start, end;
    size_t one = 1;
    clock_gettime(CLOCK_MONOTONIC, &start);
    for (int launched = 1; launched <= launches; launched++) {
        for (int i = 0; i < 2 && arguments[i]; i++)
            clSetKernelArg(kernel, i, sizeof(cl_mem), arguments + (i + launched) % 2);
        cl_event event, *wanted = asks_for_events ? &event : NULL;
        if (clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &one, &one, 0, NULL, wanted) ||
            (wanted && clReleaseEvent(event)) || (launched % batch == 0 && clFinish(queue)))
            exit(1);
    }
    clock_gettime(CLOCK_MONOTONIC, &end);
    return end.tv_sec - start.tv_sec + 1e-9 * (end.tv_nsec - start.tv_nsec);
}

int main(int count, char **words)
{
    const char *source = count > 6 ? "kernel void nothing(global int *a, global int *b, int n) {}"
                                   : "kernel void nothing() {}";
    cl_device_id device = device_named(words[1]);
    cl_context context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    cl_command_queue queue = clCreateCommandQueue(context, device, CL_QUEUE_PROFILING_ENABLE, NULL);
    cl_program program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    clBuildProgram(program, 0, NULL, "", NULL, NULL);
    cl_kernel kernel = clCreateKernel(program, "nothing", NULL);
    for (int i = 0; i < 2 && count > 6; i++)
        arguments[i] = clCreateBuffer(context, 0, 64, NULL, NULL);
    if (count > 6)
        clSetKernelArg(kernel, 2, sizeof(int), &(int){1});
    int batch = atoi(words[3]);
    asks_for_events = atoi(words[5]);
    seconds_for(queue, kernel, 1, 1);  // a driver may compile at the first
    double seconds = seconds_for(queue, kernel, atoi(words[2]), batch);
    return fprintf(fopen(words[4], "w"), "%f", seconds) < 0;
}
