// GELU(x) = max(x, 0) - |x| * Phi(-|x|), where the polynomial is fitted to log2 of Phi(-|x|). The
// error is under 1e-6, far below FP16's, and it takes a third of the instructions of erff.
__device__ __forceinline__ float gelu_of(float x) {
    const float a = fabsf(x);
    const float exponent =
        -1 + a * (-1.15102275f + a * (-0.459531755f + a * (-0.0522095023f + a * (0.00722390533f - a * 0.000491614995f))));
    return fmaf(-a, fast_exp2(exponent), fmaxf(x, 0));
}

// x * sigmoid(y), of which SiLU and the tanh form of GELU are made.
__device__ __forceinline__ float times_sigmoid(float x, float y) { return __fdividef(x, 1 + fast_exp2(-1.44269504f * y)); }

// In the order of reference.ACTIVATIONS.
enum Activation { IDENTITY, TANH, RELU, GELU, SIGMOID, SILU, GELU_TANH };

__device__ __forceinline__ float activate(float x, int activation) {
    switch (activation) {
        case TANH: return tanhf(x);
        // Not fmaxf, which would hide a NaN.
        case RELU: return x < 0 ? 0 : x;
        case GELU: return gelu_of(x);
        case SIGMOID: return 1 / (1 + expf(-x));
        case SILU: return times_sigmoid(x, x);
        case GELU_TANH: return times_sigmoid(x, 1.595769122f * (x + 0.044715f * x * x * x));
        default: return x;
    }
}
