// erfc by formula 7.1.26 of Abramowitz and Stegun. Its error, 1.5e-7, is far below FP16's, and it
// takes half the instructions of erff, which would be slower than the memory that feeds it.
__device__ __forceinline__ float gelu_of(float x) {
    const float t = __fdividef(1.0f, 1.0f + 0.3275911f * 0.70710678f * fabsf(x));
    const float series =
        t * (0.254829592f + t * (-0.284496736f + t * (1.421413741f + t * (-1.453152027f + t * 1.061405429f))));
    const float tail = 0.5f * series * fast_exp2(-0.72134752f * x * x);
    return x * (x > 0 ? 1.0f - tail : tail);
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
