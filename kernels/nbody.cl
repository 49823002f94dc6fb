// The pull of all bodies on each: n² work for n of data. A body is (x, y, z, mass).
kernel void nbody(global const float *bodies, global float *pull, int n, float softening)
{
    size_t i = get_global_id(0);
    float4 self = vload4(i, bodies);
    float x = 0, y = 0, z = 0;
    for (int j = 0; j < n; j++) {
        float4 other = vload4(j, bodies);
        float dx = other.x - self.x, dy = other.y - self.y, dz = other.z - self.z;
        float inverse = rsqrt(dx * dx + dy * dy + dz * dz + softening);
        float strength = other.w * inverse * inverse * inverse;
        x += strength * dx;
        y += strength * dy;
        z += strength * dz;
    }
    vstore3((float3)(x, y, z), i, pull);
}
