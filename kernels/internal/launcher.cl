// The parent of how="device". The lab fills in the arguments, and a LAB_ENQUEUE for each job.

// A device's queue is out of order, so each child waits for the one before.
#define LAB_ENQUEUE(job, range, ...)                                                        \
    lab_status = enqueue_kernel(get_default_queue(), CLK_ENQUEUE_FLAGS_NO_WAIT, range,      \
                                lab_waits, lab_waits ? &lab_before : 0, &lab_done, __VA_ARGS__); \
    if (lab_waits)                                                                          \
        release_event(lab_before);                                                          \
    if (lab_status != CLK_SUCCESS) {                                                        \
        vstore3((int3)(lab_status, lab_step, job), 0, lab_failure);                         \
        return;                                                                             \
    }                                                                                       \
    lab_before = lab_done;                                                                  \
    lab_waits = 1;

kernel void lab_launcher(global int *lab_failure, uint lab_first, uint lab_end $arguments)
{
    if (lab_failure[0])
        return;
    clk_event_t lab_before, lab_done;
    uint lab_waits = 0;
    int lab_status;
    for (uint lab_step = lab_first; lab_step < lab_end; lab_step++) {
        $children
    }
    release_event(lab_before);
}
