// A C library that takes a column from arrow-device, as DLPack or through Arrow's C Device Data Interface.
// It needs only the two projects' own headers:
//
//   cc -shared -fPIC -I DLPACK/include -I ARROW/include examples/consume.c -o libconsume.so
//
// In Rust, pass `tensor.into_dlpack()?.into_raw()`, or pointers to the two results of `array.into_ffi()?`.

#include <arrow/c/abi.h>
#include <dlpack/dlpack.h>
#include <math.h>
#include <string.h>

// The sum of a flat float32 tensor on the CPU, or NaN for any other. It releases the tensor.
double sum_tensor(DLManagedTensorVersioned *managed) {
    const DLTensor *tensor = &managed->dl_tensor;
    double sum = NAN;
    if (managed->version.major == DLPACK_MAJOR_VERSION && tensor->device.device_type == kDLCPU &&
        tensor->ndim == 1 && tensor->dtype.code == kDLFloat && tensor->dtype.bits == 32 && tensor->dtype.lanes == 1) {
        const float *values = (const float *)((const char *)tensor->data + tensor->byte_offset);
        sum = 0;
        for (int64_t row = 0; row < tensor->shape[0]; row++) sum += values[row * tensor->strides[0]];
    }
    managed->deleter(managed);
    return sum;
}

// The same for a column, without its nulls. It releases the column, and only reads the schema.
double sum_column(struct ArrowDeviceArray *column, const struct ArrowSchema *schema) {
    struct ArrowArray *array = &column->array;
    double sum = NAN;
    if (column->device_type == ARROW_DEVICE_CPU && strcmp(schema->format, "f") == 0) {
        const uint8_t *valid = array->buffers[0];
        const float *values = array->buffers[1];
        sum = 0;
        for (int64_t row = array->offset; row < array->offset + array->length; row++) {
            if (!valid || (valid[row / 8] >> row % 8 & 1)) sum += values[row];
        }
    }
    array->release(array);
    return sum;
}
