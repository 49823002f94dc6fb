// One radix-2 pass of a Stockham FFT, a butterfly to a work-item. It joins transforms of length
// 2^pass, and needs no bit reversal because it reads one array and writes another.
kernel void fft_pass(global const float2 *from, global float2 *to, int pass, int pairs)
{
    int i = get_global_id(0), length = 1 << pass, k = i & (length - 1);
    float turn = -(float)k / length;
    float2 twiddle = (float2)(cospi(turn), sinpi(turn)), even = from[i], odd = from[i + pairs];
    odd = (float2)(odd.x * twiddle.x - odd.y * twiddle.y, odd.x * twiddle.y + odd.y * twiddle.x);
    to[2 * i - k] = even + odd;
    to[2 * i - k + length] = even - odd;
}
