// The logarithms of each frame's mel powers, with a block a frame. level_mel.cu comes after it.
// Samples from `count` on are silence, and the clip is mirrored at both ends.

constexpr int FREQUENCIES = FFT / 2 + 1;

// `filters` is [FREQUENCIES, mels]. For so short a frame, a plain Fourier sum will do.
extern "C" __global__ void log_mel(const short* samples, int count, const float* filters, int mels, float* out) {
    __shared__ float frame[FFT], cosines[FFT], sines[FFT], powers[FREQUENCIES];

    const int last = gridDim.x * HOP - 1;
    for (int n = threadIdx.x; n < FFT; n += blockDim.x) {
        int at = abs(int(blockIdx.x) * HOP + n - FFT / 2);
        if (at > last) at = 2 * last - at;
        sincospif(2.0f * n / FFT, sines + n, cosines + n);
        frame[n] = at < count ? samples[at] / 32768.0f * 0.5f * (1 - cosines[n]) : 0;
    }
    __syncthreads();

    for (int frequency = threadIdx.x; frequency < FREQUENCIES; frequency += blockDim.x) {
        float real = 0, imaginary = 0;
        for (int n = 0; n < FFT; ++n) {
            real += frame[n] * cosines[n * frequency % FFT];
            imaginary += frame[n] * sines[n * frequency % FFT];
        }
        powers[frequency] = real * real + imaginary * imaginary;
    }
    __syncthreads();

    for (int mel = threadIdx.x; mel < mels; mel += blockDim.x) {
        float power = 0;
        for (int frequency = 0; frequency < FREQUENCIES; ++frequency)
            power += powers[frequency] * filters[frequency * mels + mel];
        out[blockIdx.x * mels + mel] = log10f(fmaxf(power, 1e-10f));
    }
}
