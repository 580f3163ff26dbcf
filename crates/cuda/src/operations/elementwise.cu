enum class Kind { Add, AddBias, Clamp, Clear, Duplicate, Gate, GatedAdd, Glu, Silu, Gelu, GeluTanh };

KERNEL(elementwise) {
    using Pack = Values<PACK>;
    constexpr Kind kind = Kind(KIND);
    const u64 start = (u64(blockIdx.x) * THREADS + threadIdx.x) * PACK;
    if (start >= arguments.size) {
        return;
    }
    // The compiler drops the loads that a kind does not use.
    const Pack target = Pack::at(arguments.target + start);
    const Pack input = arguments.input ? Pack::at(arguments.input + start) : Pack{};
    Pack table = {};
    if constexpr (kind == Kind::AddBias || kind == Kind::GatedAdd) {
        const u64 row = start / arguments.width, entry = arguments.choices ? arguments.choices[row] : 0;
        table = Pack::at(arguments.table + (entry * arguments.width + (start - row * arguments.width)));
    }
    const auto result = [&](int index) {
        switch (kind) {
        case Kind::Add: return target[index] + arguments.scale * input[index];
        case Kind::AddBias: return target[index] + table[index];
        case Kind::Clamp: return fminf(fmaxf(target[index], -arguments.scale), arguments.scale);
        case Kind::Duplicate: return input[index];
        case Kind::Gate: return target[index] * sigmoid(input[index]);
        case Kind::GatedAdd: return fmaf(table[index], input[index], target[index]);
        case Kind::Glu: return arguments.activation(target[index], input[index]);
        case Kind::Silu: return silu(target[index]);
        case Kind::Gelu: return gelu(target[index]);
        case Kind::GeluTanh: return gelu_tanh(target[index]);
        case Kind::Clear: break;
        }
        return 0.0f;
    };
    Pack::of(result).store(arguments.target + start);
}
