// One token that the decoder is fed. decoder_reference.ROW explains the fields.

constexpr int MASK_WORDS = 4;

struct FedRow {
    int id, position, rule, earliest, number, slot, past, encoded, moved, moved_from;
    unsigned mask[MASK_WORDS];

    __device__ __forceinline__ bool is_padding() const { return slot < 0; }
};
