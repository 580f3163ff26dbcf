// How a head lies once it is in 8 bits. It is padded to 128 channels, and with copies of its last row to whole tiles.
//
// A tile is 128 lines of 128 bytes, swizzled as the tensor cores read them, so it is copied as it is. A line holds a
// query or a key in signed bytes, or one channel of the tile's values in unsigned ones.

constexpr u32 CHANNELS = 128, TILE = 128, LINE_BYTES = 128, TILE_BYTES = TILE * LINE_BYTES;
// The code of a value of zero, once its channel's mean has been taken out.
constexpr float VALUE_ZERO = 128.0f;

// Where 16 bytes of a line lie. Those of eight lines fall into different banks.
DEVICE u32 place(u32 line, u32 piece) {
    return line * LINE_BYTES + (piece ^ line % 8) * 16;
}

// The four lanes that hold a row of scores each get a run of 32 consecutive keys, which share a scale.
constexpr u32 RUN = TILE / 4;

struct alignas(8) Scales {
    // That of a run of keys, and that of all the tile's values.
    float keys, values;
};

// A tile of keys and their values.
struct alignas(256) Record {
    u8 keys[TILE_BYTES], values[TILE_BYTES];
    Scales scales[4];
};

enum Part : u32 { QUERIES, KEYS, VALUES };

// Of one channel, over some rows.
struct alignas(16) Moments {
    float sum, squares, lowest, highest;

    static DEVICE Moments none() { return {0.0f, 0.0f, -LOWEST, LOWEST}; }

    DEVICE void merge(Moments other) {
        *this = {sum + other.sum, squares + other.squares, fminf(lowest, other.lowest), fmaxf(highest, other.highest)};
    }
};

// What is taken out of each channel of a head before it is quantised: the code is `(input − mean) · factor`, scaled.
struct Levels {
    // Of each `Part`.
    float means[3][CHANNELS], factors[3][CHANNELS];
};
