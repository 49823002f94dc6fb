// For jobs and variants: what each kernel's arguments are. An argument is only bytes, so the layer
// must remember which are the handles of what, and for how long. It does so also while it stands
// by.
#include "layer.h"

#define PURPOSE FOR_ARGUMENTS

struct memory *memory_of(handle object)
{
    struct memory *memory = details(MEMORY, (word)object, sizeof *memory);
    if (memory->history.log_number != log_number)
        memory->history = (struct history){log_number, .uploads = 1};
    return memory;
}

static handle made(enum sort sort, handle object)
{
    word serial = new_serial();
    LOCKED;
    if (object)
        *memory_of(object) = (struct memory){sort, 1, serial};
    return object;
}

// None of these has more parameters, and all of theirs are passed as words.
#define MAKER(slot, sort, name)                                                              \
    HOOK(slot, handle, name, word a, word b, word c, word d, word e, word f, word g, word h, \
         word i, word j)                                                                     \
    {                                                                                        \
        return made(sort, next_##name(a, b, c, d, e, f, g, h, i, j));                        \
    }
MAKER(14, BUFFER, buffer)
MAKER(146, BUFFER, buffer_with)
MAKER(82, BUFFER, sub_buffer)
MAKER(66, BUFFER, buffer_from_gl)
MAKER(15, IMAGE, image_2d)
MAKER(16, IMAGE, image_3d)
MAKER(96, IMAGE, image)
MAKER(147, IMAGE, image_with)
MAKER(108, IMAGE, image_from_gl)
MAKER(22, SAMPLER, sampler)
MAKER(133, SAMPLER, sampler_with)
MAKER(124, PIPE, new_pipe)

#define COUNTER(slot, change, name)                                    \
    HOOK(slot, int32_t, name, handle object)                           \
    {                                                                  \
        {                                                              \
            LOCKED;                                                    \
            struct memo *memo = find(MEMORY, (word)object);            \
            if (memo && ((struct memory *)memo->more)->references > 0) \
                ((struct memory *)memo->more)->references += change;   \
        }                                                              \
        return next_##name(object);                                    \
    }
COUNTER(17, 1, retain_memory)
COUNTER(18, -1, release_memory)
COUNTER(23, 1, retain_sampler)
COUNTER(24, -1, release_sampler)

static void set(handle handle, uint32_t index, struct argument argument)  // under the lock
{
    struct kernel *kernel = details(KERNEL, (word)handle, sizeof *kernel);
    if (index >= kernel->count)
        kernel->arguments = realloc(kernel->arguments, (index + 1) * sizeof argument);
    while (index >= kernel->count)
        kernel->arguments[kernel->count++] = (struct argument){UNSET};
    void *old = kernel->arguments[index].sort == VALUE ? kernel->arguments[index].value : NULL;
    if (argument.sort == VALUE)
        argument.value = memcpy(realloc(old, argument.size + 1), argument.value, argument.size);
    else
        free(old);
    kernel->arguments[index] = argument;
}

// A handle that the program has since released counts as unset, as it must not be touched.
struct argument argument_in(const struct kernel *kernel, uint32_t index)  // under the lock
{
    struct argument argument =
        index < kernel->count ? kernel->arguments[index] : (struct argument){UNSET};
    struct memory *memory = argument.memory;
    bool is_gone = memory && (!memory->references || memory->serial != argument.serial);
    return is_gone ? (struct argument){UNSET} : argument;
}

struct argument argument_of(handle kernel, uint32_t index)
{
    LOCKED;
    return argument_in(details(KERNEL, (word)kernel, sizeof(struct kernel)), index);
}

HOOK(SET_ARGUMENT, int32_t, set_argument, handle kernel, uint32_t index, size_t size, void *value)
{
    int32_t status = next_set_argument(kernel, index, size, value);
    handle candidate = NULL;
    if (status)
        return status;
    if (value && size == sizeof candidate)
        memcpy(&candidate, value, size);
    LOCKED;
    struct memo *memo = find(MEMORY, (word)candidate);
    struct memory *memory = memo ? memo->more : NULL;
    if (memory && memory->references)
        set(kernel, index,
            (struct argument){memory->sort, size, candidate, memory->serial, .memory = memory});
    else
        set(kernel, index, (struct argument){value ? VALUE : LOCAL, size, value});
    return 0;
}

static int32_t pointed(int32_t status, handle kernel, uint32_t index, void *pointer, bool is_usm)
{
    LOCKED;
    if (!status)  // as with a buffer, no value stands for a null pointer
        set(kernel, index,
            (struct argument){pointer ? POINTER : LOCAL, sizeof pointer, pointer, 0, is_usm});
    return status;
}

HOOK(SET_SVM_ARGUMENT, int32_t, set_svm, handle kernel, uint32_t index, void *pointer)
{
    return pointed(next_set_svm(kernel, index, pointer), kernel, index, pointer, false);
}

HOOK(USM_SET_ARGUMENT, int32_t, set_usm, handle kernel, uint32_t index, void *pointer)
{
    return pointed(next_set_usm(kernel, index, pointer), kernel, index, pointer, true);
}

HOOK(CLONE_KERNEL, handle, clone_arguments, handle original, int32_t *error)
{
    handle clone = next_clone_arguments(original, error);
    LOCKED;
    struct kernel *kernel = details(KERNEL, (word)original, sizeof *kernel);
    for (uint32_t i = 0; clone && i < kernel->count; i++)
        set(clone, i, kernel->arguments[i]);
    return clone;
}
