// How a new value changes an old one: see `Update`.

const STORE = 0u;
const CLEAR = 1u;
const SCALE = 2u;
const ADD = 3u;
const GATE = 4u;
const SILU = 5u;
const SITU = 6u;
const GELU_TANH = 7u;
const APPLY_SILU = 8u;
const APPLY_GELU = 9u;
const APPLY_GELU_TANH = 10u;
const CLAMP = 11u;

fn reads_old_value() -> bool {
    return arguments.update >= ADD;
}

fn updated(old: f32, fresh: f32) -> f32 {
    switch arguments.update {
        case SCALE: { return arguments.factor * fresh; }
        case ADD: { return old + arguments.factor * fresh; }
        case GATE: { return old * sigmoid(fresh); }
        case SILU: { return silu(old) * fresh; }
        case SITU: { return situ(old, fresh, arguments.factor, arguments.second_factor); }
        case GELU_TANH: { return gelu_tanh(old) * fresh; }
        case APPLY_SILU: { return silu(old); }
        case APPLY_GELU: { return gelu(old); }
        case APPLY_GELU_TANH: { return gelu_tanh(old); }
        case CLAMP: { return clamp(old, -arguments.factor, arguments.factor); }
        default: { return fresh; }
    }
}
