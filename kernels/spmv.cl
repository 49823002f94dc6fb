// y = A·x for a matrix in compressed sparse rows. A row costs as much as it is long.
kernel void spmv(global const int *row_starts, global const int *columns,
                 global const float *values, global const float *x, global float *y)
{
    size_t row = get_global_id(0);
    float sum = 0;
    for (int k = row_starts[row]; k < row_starts[row + 1]; k++)
        sum += values[k] * x[columns[k]];
    y[row] = sum;
}
