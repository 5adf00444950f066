// The text that a token belongs to. Text i is the tokens from offsets[i] up to offsets[i + 1].
__device__ __forceinline__ int text_of(const int* offsets, int count, int token) {
    int low = 0, high = count;
    while (high - low > 1) {
        const int middle = (low + high) / 2;
        if (offsets[middle] <= token) low = middle;
        else high = middle;
    }
    return low;
}
