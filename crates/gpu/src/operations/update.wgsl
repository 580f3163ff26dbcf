// How a new value changes an old one: see `Update`.

const STORE = 0u;
const CLEAR = 1u;
const SCALE = 2u;
const ADD = 3u;
const GATE = 4u;
const SILU = 5u;
const SITU = 6u;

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
        default: { return fresh; }
    }
}
