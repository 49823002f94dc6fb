// c = a × b for square matrices. A work-group is GROUP_X × GROUP_Y work-items, and each of them
// computes ITEM_X × ITEM_Y elements. DEPTH columns of a and rows of b pass through local memory at
// a time. The tiles and DEPTH must divide n.
#define TILE_X (GROUP_X * ITEM_X)
#define TILE_Y (GROUP_Y * ITEM_Y)

kernel void tiled_gemm(global const float *a, global const float *b, global float *c, int n)
{
    local float a_tile[TILE_Y][DEPTH + PAD], b_tile[DEPTH][TILE_X];
    int x = get_local_id(0), y = get_local_id(1);
    int left = get_group_id(0) * TILE_X, top = get_group_id(1) * TILE_Y;
    float sums[ITEM_Y][ITEM_X] = {{0}};

    for (int first = 0; first < n; first += DEPTH) {
        for (int i = y * GROUP_X + x; i < TILE_Y * DEPTH; i += GROUP_X * GROUP_Y)
            a_tile[i / DEPTH][i % DEPTH] = a[(top + i / DEPTH) * n + first + i % DEPTH];
        for (int i = y * GROUP_X + x; i < DEPTH * TILE_X; i += GROUP_X * GROUP_Y)
            b_tile[i / TILE_X][i % TILE_X] = b[(first + i / TILE_X) * n + left + i % TILE_X];
        barrier(CLK_LOCAL_MEM_FENCE);
        for (int k = 0; k < DEPTH; k++)
            for (int j = 0; j < ITEM_Y; j++)
                for (int i = 0; i < ITEM_X; i++)
                    sums[j][i] += a_tile[y + j * GROUP_Y][k] * b_tile[k][x + i * GROUP_X];
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    for (int j = 0; j < ITEM_Y; j++)
        for (int i = 0; i < ITEM_X; i++)
            c[(top + y + j * GROUP_Y) * n + left + x + i * GROUP_X] = sums[j][i];
}
