// A SYCL program that gives each half of a CPU a queue and half of the work. It does so twice:
// first waiting for each half as it is submitted, and then submitting both before it waits.
#include <algorithm>
#include <sycl/sycl.hpp>

constexpr size_t HALF = 1 << 20;

static sycl::event mix(sycl::queue &queue, unsigned *x)
{
    return queue.parallel_for<class mix_half>(HALF, [=](sycl::id<1> i) {
        unsigned own = x[i];
        for (unsigned k = 0; k < 400; k++)
            own = (own ^ (own >> 7)) * 2654435761u + k;
        x[i] = own;
    });
}

int main()
{
    sycl::device cpu(sycl::cpu_selector_v);
    auto half = cpu.get_info<sycl::info::device::max_compute_units>() / 2;
    auto devices = cpu.create_sub_devices<sycl::info::partition_property::partition_equally>(half);
    sycl::queue first(devices.at(0)), second(devices.at(1));
    unsigned *a = sycl::malloc_shared<unsigned>(HALF, first);
    unsigned *b = sycl::malloc_shared<unsigned>(HALF, second);
    std::fill_n(a, HALF, 1);
    std::fill_n(b, HALF, 1);
    for (int round = 0; round < 2; round++) {  // the drivers compile in the first
        mix(first, a).wait();
        mix(second, b).wait();
    }
    mix(first, a);
    mix(second, b);
    first.wait();
    second.wait();
    return !std::equal(a, a + HALF, b);
}
