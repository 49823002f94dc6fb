// programs SCENE: SYCL programs for the layer to capture. Each prints one element of its result.
#include <iostream>
#include <string>
#include <sycl/sycl.hpp>
#include <vector>

constexpr size_t n = 100003;  // a prime, so that SYCL rounds the range up

static int with_buffers(sycl::queue &queue)
{
    std::vector<int> data(n, 2);
    sycl::buffer<int> buffer(data);
    for (int round = 0; round < 3; round++)
        queue.submit([&](sycl::handler &group) {
            sycl::accessor x(buffer, group);
            group.parallel_for<class scale>(n, [=](sycl::id<1> i) { x[i] *= 3; });
        });
    return sycl::host_accessor(buffer)[5];
}

static int with_usm(sycl::queue &queue)
{
    std::vector<int> data(n, 2);
    int *x = sycl::malloc_device<int>(n + 16, queue) + 16,
        *sum = sycl::malloc_shared<int>(1, queue);
    for (int round = 0; round < 20; round++) {
        queue.copy(data.data(), x, n).wait();
        queue.parallel_for<class bump>(n, [=](sycl::id<1> i) { x[i] += 1; }).wait();
        queue.copy(x, data.data(), n).wait();
    }
    *sum = 0;
    auto add = [=](sycl::id<1> i, auto &total) { total += x[i]; };
    queue.parallel_for<class total>(sycl::range<1>(n), sycl::reduction(sum, std::plus<>()), add)
        .wait();
    return *sum;
}

int main(int, char **words)
{
    sycl::queue queue;
    std::cout << (std::string(words[1]) == "usm" ? with_usm(queue) : with_buffers(queue)) << "\n";
}
