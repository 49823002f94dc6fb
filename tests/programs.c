// programs SCENE DEVICE: OpenCL programs for the layer to capture. A failed call aborts.
#define CL_ENABLE_BETA_EXTENSIONS
#include <CL/cl.h>
#include <CL/cl_ext.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#define N 1024
#define MUST(status) ((status) ? fprintf(stderr, "line %d failed\n", __LINE__), abort() : (void)0)
#define LAST 0, NULL, NULL

static const char *source =
    "kernel void twice(global int *x) { x[get_global_id(0)] *= 2; }\n"
    "kernel void paint(write_only image2d_t image) { write_imagef(image, (int2)0, 1); }\n";
static cl_platform_id platform;
static cl_device_id device;
static cl_context context;
static cl_command_queue queue;
static cl_program program;
static int host[N];
static size_t n = N;

static cl_mem new_buffer(cl_mem_flags flags)
{
    return clCreateBuffer(context, flags | CL_MEM_COPY_HOST_PTR, sizeof host, host, NULL);
}

static cl_kernel twice(cl_mem buffer)
{
    cl_kernel kernel = clCreateKernel(program, "twice", NULL);
    MUST(clSetKernelArg(kernel, 0, sizeof buffer, &buffer));
    return kernel;
}

static void launch(cl_command_queue queue, cl_kernel kernel, int count)
{
    while (count--)
        MUST(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &n, NULL, LAST));
}

static void zoo(void)
{
    size_t zero[] = {0, 0, 0}, region[] = {8, 4, 1};
    cl_mem a = new_buffer(0), b = clCreateBuffer(context, 0, sizeof host, NULL, NULL);
    MUST(clEnqueueFillBuffer(queue, b, host, 4, 0, 64, LAST));
    MUST(clEnqueueWriteBuffer(queue, a, 0, 0, 128, host, LAST));
    launch(queue, twice(a), 1);
    MUST(clEnqueueCopyBuffer(queue, a, b, 0, 0, 256, LAST));
    void *mapped = clEnqueueMapBuffer(queue, b, 1, CL_MAP_READ, 0, 16, LAST, NULL);
    MUST(clEnqueueUnmapMemObject(queue, b, mapped, LAST));
    MUST(clEnqueueWriteBufferRect(queue, b, 1, zero, zero, region, 0, 0, 0, 0, host, LAST));
    MUST(clEnqueueCopyBufferRect(queue, a, b, zero, zero, region, 0, 0, 0, 0, LAST));
    MUST(clEnqueueReadBufferRect(queue, b, 1, zero, zero, region, 0, 0, 0, 0, host, LAST));

    cl_image_format format = {CL_RGBA, CL_FLOAT};
    cl_image_desc shape = {CL_MEM_OBJECT_IMAGE2D, 8, 8};
    cl_mem image = clCreateImage(context, 0, &format, &shape, NULL, NULL);
    cl_kernel paint = clCreateKernel(program, "paint", NULL);
    MUST(clEnqueueWriteImage(queue, image, 1, zero, region, 0, 0, host, LAST));
    MUST(clSetKernelArg(paint, 0, sizeof image, &image));
    MUST(clEnqueueTask(queue, paint, LAST));
    MUST(clEnqueueCopyImageToBuffer(queue, image, b, zero, region, 0, LAST));
    MUST(clEnqueueCopyBufferToImage(queue, b, image, 0, zero, region, LAST));
    MUST(clEnqueueFillImage(queue, image, host, zero, region, LAST));
    MUST(clEnqueueReadImage(queue, image, 1, zero, region, 0, 0, host, LAST));

    char *svm = clSVMAlloc(context, CL_MEM_READ_WRITE, 2 * sizeof host, 0);
    cl_kernel shared = clCreateKernel(program, "twice", NULL);
    MUST(clEnqueueSVMMemFill(queue, svm, host, 4, sizeof host, LAST));
    MUST(clEnqueueSVMMemcpy(queue, 1, svm + 64, host, 64, LAST));
    MUST(clSetKernelArgSVMPointer(shared, 0, svm));
    launch(queue, shared, 1);
    MUST(clEnqueueSVMMemcpy(queue, 1, svm + 1024, svm, 96, LAST));
    MUST(clEnqueueSVMMemcpy(queue, 1, host, svm, 32, LAST));
    MUST(clEnqueueSVMMap(queue, 1, CL_MAP_READ, svm, 48, LAST));
    MUST(clEnqueueSVMUnmap(queue, svm, LAST));
    MUST(clFinish(queue));
}

// It prints what its last kernel leaves.
static void sequence(void)
{
    const char *header = "typedef struct { float scale; char flag; int shift; } Map;\n";
    const char *helper = "int plus(int x, int y) { return x + y; }\n";
    const char *text =
        "#include \"map.h\"\nint plus(int, int);\n"
        "kernel void apply(global int *y, global const int *x, Map map, local int *tile,\n"
        "                  global int *unused, long far) {\n"
        "    int i = get_global_id(0), me = get_local_id(0);\n"
        "    tile[me] = x[i - get_global_offset(0)];\n"
        "    barrier(CLK_LOCAL_MEM_FENCE);\n"
        "    y[i] += plus(tile[15 - me] * map.scale, map.shift + BIAS + (far >> 40));\n"
        "}\n";
    const char *name = "map.h";
    cl_program included = clCreateProgramWithSource(context, 1, &header, NULL, NULL);
    cl_program parts[] = {clCreateProgramWithSource(context, 1, &text, NULL, NULL),
                          clCreateProgramWithSource(context, 1, &helper, NULL, NULL)};
    MUST(clCompileProgram(parts[0], 0, NULL, "-DBIAS=3", 1, &included, &name, NULL, NULL));
    MUST(clCompileProgram(parts[1], 0, NULL, "", 0, NULL, NULL, NULL, NULL));
    cl_program linked = clLinkProgram(context, 0, NULL, "", 2, parts, NULL, NULL, NULL);
    cl_kernel apply = clCreateKernel(linked, "apply", NULL);

    cl_mem x = new_buffer(CL_MEM_HOST_NO_ACCESS), y = new_buffer(0), other = new_buffer(0);
    cl_buffer_region half = {sizeof host / 2, sizeof host / 2};
    cl_mem top = clCreateSubBuffer(y, 0, CL_BUFFER_CREATE_TYPE_REGION, &half, NULL);
    struct {
        float scale;
        char flag;
        int shift;
    } map = {2, 1, 5};
    size_t offset = 32, size = 256, local = 16, wrong = 7;
    cl_long far = 1LL << 41;
    MUST(clSetKernelArg(apply, 0, sizeof top, &top));
    MUST(clSetKernelArg(apply, 1, sizeof x, &x));
    MUST(clSetKernelArg(apply, 2, sizeof map, &map));
    MUST(clSetKernelArg(apply, 3, 64, NULL));
    MUST(clSetKernelArg(apply, 4, sizeof x, NULL));
    MUST(clSetKernelArg(apply, 5, sizeof far, &far));
    for (int round = 0; round < 3; round++) {
        MUST(clEnqueueNDRangeKernel(queue, apply, 1, &offset, &size, &local, LAST));
        MUST(!clEnqueueNDRangeKernel(queue, apply, 1, NULL, &size, &wrong, LAST));
        MUST(clEnqueueFillBuffer(queue, top, &round, 4, 160, 40, LAST));
        MUST(clEnqueueWriteBuffer(queue, y, 1, 2400, 80, host + round, LAST));
        int *mapped = clEnqueueMapBuffer(queue, other, 1, CL_MAP_WRITE, 0, 16, LAST, NULL);
        mapped[1] = 77 + round;
        MUST(clEnqueueUnmapMemObject(queue, other, mapped, LAST));
        MUST(clEnqueueCopyBuffer(queue, other, x, 0, 400, 64, LAST));
        launch(queue, twice(y), 1);
    }
    MUST(clEnqueueReadBuffer(queue, y, 1, 0, sizeof host, host, LAST));
    for (int i = 0; i < N; i++)
        printf("%d ", host[i]);
    puts("");
}

static void *one_thread(void *unused)
{
    cl_queue_properties any_order[] = {CL_QUEUE_PROPERTIES, CL_QUEUE_OUT_OF_ORDER_EXEC_MODE_ENABLE,
                                       0};
    // Intel's runtime can deadlock by itself when threads finish such queues at once.
    char name[256];
    MUST(clGetPlatformInfo(platform, CL_PLATFORM_NAME, sizeof name, name, NULL));
    any_order[1] *= !strstr(name, "Intel");
    cl_command_queue own = clCreateCommandQueueWithProperties(context, device, any_order, NULL);
    cl_kernel kernel = twice(new_buffer(0));
    launch(own, kernel, 3000);
    launch(queue, kernel, 100);
    MUST(clFinish(own) || clFinish(queue) || clReleaseCommandQueue(own));
    return NULL;
}

static void threads(void)
{
    pthread_t threads[4];
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, one_thread, NULL);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

static void gated(void)
{
    cl_event gate = clCreateUserEvent(context, NULL), last;
    cl_kernel kernel = twice(new_buffer(0));
    MUST(clEnqueueBarrierWithWaitList(queue, 1, &gate, NULL));
    launch(queue, kernel, 1);
    MUST(clSetUserEventStatus(gate, CL_COMPLETE));
    MUST(clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &n, NULL, 0, NULL, &last) ||
         clFlush(queue));
    for (cl_int status = 1; status;)
        clGetEventInfo(last, CL_EVENT_COMMAND_EXECUTION_STATUS, sizeof status, &status, NULL);
    _exit(0);
}

static void roundtrip(void)
{
    size_t size = 1 << 22;
    int *data = calloc(size, 1), *table = calloc(size, 1);
    cl_mem buffer = clCreateBuffer(context, 0, size, NULL, NULL);
    cl_mem constants = clCreateBuffer(context, 0, size, NULL, NULL);
    cl_kernel kernel = twice(buffer);
    data[0] = table[1] = 1;
    for (int round = 0; round < 20; round++) {
        MUST(clEnqueueWriteBuffer(queue, constants, 1, 0, size, table, LAST));
        MUST(clEnqueueWriteBuffer(queue, buffer, 1, 0, size, data, LAST));
        launch(queue, kernel, 1);
        MUST(clEnqueueReadBuffer(queue, buffer, 1, 0, size, data, LAST));
    }
}

static void crash(void)
{
    launch(queue, twice(new_buffer(0)), 200);
    MUST(clFinish(queue));
    if (!fork())
        exit(0);  // a child must not touch its parent's log or events
    wait(NULL);
    raise(SIGKILL);
}

static void unawaited(void)
{
    launch(queue, twice(new_buffer(0)), 5);
    MUST(clFlush(queue));
    fputs("to stderr", stderr);
    exit(7);
}

// It exits with 77 where the driver has no such function.
#define EXTENSION(name)                                                         \
    name##_fn name = clGetExtensionFunctionAddressForPlatform(platform, #name); \
    if (!name)                                                                  \
    exit(77)

static void show(cl_mem buffer)
{
    MUST(clEnqueueReadBuffer(queue, buffer, 1, 0, sizeof host, host, LAST));
    printf("%d\n", host[3]);
}

static cl_kernel built(const char *text)
{
    cl_program own = clCreateProgramWithSource(context, 1, &text, NULL, NULL);
    MUST(clBuildProgram(own, 0, NULL, "", NULL, NULL));
    return clCreateKernel(own, "k", NULL);
}

static cl_kernel relayed;
static _Atomic int relays_left = 10;

static void CL_CALLBACK relay(cl_event ended, cl_int status, void *unused)
{
    cl_event next;
    if (--relays_left > 0) {
        MUST(clEnqueueNDRangeKernel(queue, relayed, 1, NULL, &n, NULL, 0, NULL, &next));
        MUST(clSetEventCallback(next, CL_COMPLETE, relay, NULL) || clFlush(queue));
    }
}

static void callbacks(void)
{
    cl_mem buffer = new_buffer(0);
    relayed = twice(buffer);
    relay(NULL, 0, NULL);
    while (relays_left > 0)
        usleep(1000);
    show(buffer);
}

static void cut_short(void)
{
    cl_kernel endless = built("kernel void k(volatile global int *x) { while (!*x); }");
    cl_mem buffer = new_buffer(0);
    MUST(clSetKernelArg(endless, 0, sizeof buffer, &buffer) || clEnqueueTask(queue, endless, LAST));
    MUST(clFlush(queue));
    signal(SIGINT, SIG_DFL);
    raise(SIGINT);
}

static void reused_handles(void)
{
    for (int round = 0; round < 20; round++) {
        cl_mem buffer = new_buffer(0);
        cl_kernel kernel = twice(buffer);
        launch(queue, kernel, 1);
        MUST(clFinish(queue) || clReleaseKernel(kernel) || clReleaseMemObject(buffer));
        kernel = clCreateKernel(program, "twice", NULL);
        MUST(!clEnqueueNDRangeKernel(queue, kernel, 1, NULL, &n, NULL, LAST));
        MUST(clReleaseKernel(kernel));
    }
}

static void *new_queues(void *gate)
{
    pthread_barrier_wait(gate);
    for (int i = 0; i < 20; i++) {
        cl_command_queue own = clCreateCommandQueue(context, device, 0, NULL);
        launch(own, twice(new_buffer(0)), 1);
        MUST(clFinish(own));
    }
    return NULL;
}

static void racing_queues(void)
{
    pthread_t threads[4];
    pthread_barrier_t gate;
    pthread_barrier_init(&gate, NULL, 4);
    for (int i = 0; i < 4; i++)
        pthread_create(&threads[i], NULL, new_queues, &gate);
    for (int i = 0; i < 4; i++)
        pthread_join(threads[i], NULL);
}

static void CL_CALLBACK set_to_100(void *block)
{
    for (int i = 0; i < N; i++)
        (*(int **)block)[i] = 100;
}

static void native_kernel(void)
{
    cl_mem buffer = new_buffer(0), block = buffer;
    const void *place = &block;
    launch(queue, twice(buffer), 1);
    if (clEnqueueNativeKernel(queue, set_to_100, &block, sizeof block, 1, &buffer, &place, LAST))
        exit(77);
    launch(queue, twice(buffer), 1);
    show(buffer);
}

static void command_buffer(void)
{
    EXTENSION(clCreateCommandBufferKHR);
    EXTENSION(clCommandNDRangeKernelKHR);
    EXTENSION(clFinalizeCommandBufferKHR);
    EXTENSION(clEnqueueCommandBufferKHR);
    cl_mem buffer = new_buffer(0);
    cl_command_buffer_khr commands = clCreateCommandBufferKHR(1, &queue, NULL, NULL);
    if (!commands)
        exit(77);
    for (int i = 0; i < 2; i++)
        MUST(clCommandNDRangeKernelKHR(commands, NULL, NULL, twice(buffer), 1, NULL, &n, NULL, LAST,
                                       NULL));
    MUST(clFinalizeCommandBufferKHR(commands));
    launch(queue, twice(buffer), 1);
    MUST(clEnqueueCommandBufferKHR(0, NULL, commands, LAST));
    launch(queue, twice(buffer), 1);
    show(buffer);
}

static void usm(void)
{
    EXTENSION(clDeviceMemAllocINTEL);
    EXTENSION(clEnqueueMemcpyINTEL);
    EXTENSION(clEnqueueMemFillINTEL);
    EXTENSION(clSetKernelArgMemPointerINTEL);
    int *memory = clDeviceMemAllocINTEL(context, device, NULL, 2 * sizeof host, 0, NULL), one = 1;
    cl_kernel kernel = built(
        "kernel void k(global int *x) {"
        "    x[get_global_id(0)] += x[(int)get_global_id(0) - 1024]; }");
    MUST(clEnqueueMemFillINTEL(queue, memory + N, &one, 4, sizeof host, LAST));
    MUST(clEnqueueMemcpyINTEL(queue, 1, memory, host, sizeof host, LAST));
    MUST(clSetKernelArgMemPointerINTEL(kernel, 0, memory + N));
    launch(queue, kernel, 2);
    MUST(clEnqueueMemcpyINTEL(queue, 1, host, memory + N, sizeof host, LAST));
    printf("%d\n", host[3]);
}

static void linked_list(void)
{
    void **nodes = clSVMAlloc(context, CL_MEM_READ_WRITE, 64, 0), *link = nodes + 1;
    cl_kernel kernel = built("kernel void k(global ulong *x) { *(global int *)x[0] = 1; }");
    MUST(clEnqueueSVMMemcpy(queue, 1, nodes, &link, sizeof link, LAST));
    MUST(clSetKernelArgSVMPointer(kernel, 0, nodes) || clEnqueueTask(queue, kernel, LAST));
    MUST(clFinish(queue));
}

static void wait_list(void)
{
    cl_command_queue other = clCreateCommandQueue(context, device, 0, NULL);
    cl_mem buffer = new_buffer(0);
    cl_event doubled;
    MUST(clEnqueueNDRangeKernel(queue, twice(buffer), 1, NULL, &n, NULL, 0, NULL, &doubled));
    MUST(clFlush(queue));
    MUST(clEnqueueReadBuffer(other, buffer, 1, 0, sizeof host, host, 1, &doubled, NULL));
}

// The first run builds the kernel and saves its binary in the file $CACHE. Later runs load that.
static void cached(void)
{
    static unsigned char binary[1 << 22];
    unsigned char *start = binary;
    FILE *file = fopen(getenv("CACHE"), "a+b");
    size_t size = fread(binary, 1, sizeof binary, file);
    if (!size) {
        MUST(clGetProgramInfo(program, CL_PROGRAM_BINARY_SIZES, sizeof size, &size, NULL));
        MUST(clGetProgramInfo(program, CL_PROGRAM_BINARIES, sizeof start, &start, NULL));
        fwrite(binary, 1, size, file);
    }
    program = clCreateProgramWithBinary(context, 1, &device, &size, (void *)&start, NULL, NULL);
    MUST(clBuildProgram(program, 0, NULL, "", NULL, NULL));
    cl_mem buffer = new_buffer(0);
    launch(queue, twice(buffer), 1);
    show(buffer);
}

int main(int count, char **words)
{
    cl_platform_id platforms[16];
    char name[256] = "";
    MUST(clGetPlatformIDs(16, platforms, NULL));
    for (int i = 0; strncmp(name, words[2], strlen(words[2])); i++)
        if (!clGetDeviceIDs(platforms[i], CL_DEVICE_TYPE_ALL, 1, &device, NULL))
            clGetDeviceInfo(device, CL_DEVICE_NAME, sizeof name, name, NULL);
    clGetDeviceInfo(device, CL_DEVICE_PLATFORM, sizeof platform, &platform, NULL);
    context = clCreateContext(NULL, 1, &device, NULL, NULL, NULL);
    queue = clCreateCommandQueue(context, device, 0, NULL);
    program = clCreateProgramWithSource(context, 1, &source, NULL, NULL);
    MUST(clBuildProgram(program, 0, NULL, "", NULL, NULL));
    for (int i = 0; i < N; i++)
        host[i] = i;
#define SCENE(scene)               \
    if (!strcmp(words[1], #scene)) \
    scene()
    SCENE(zoo);
    SCENE(sequence);
    SCENE(threads);
    SCENE(gated);
    SCENE(roundtrip);
    SCENE(crash);
    SCENE(unawaited);
    SCENE(callbacks);
    SCENE(cut_short);
    SCENE(reused_handles);
    SCENE(racing_queues);
    SCENE(native_kernel);
    SCENE(command_buffer);
    SCENE(usm);
    SCENE(linked_list);
    SCENE(wait_list);
    SCENE(cached);
}
