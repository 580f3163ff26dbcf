// A workgroup for each output position. It finds each tap's source once, and then copies all channels.

struct Axis { length: u32, outputs: u32, taps: u32, stride: u32, dilation: u32, padding: u32, reflects: u32 }

// The source of a tap that meets a zero.
const PADDING = 0xffffffffu;

var<workgroup> sources: array<u32, TAPS>;

fn source_along(axis: Axis, position: u32, tap: u32) -> u32 {
    let at = i32(position % axis.outputs * axis.stride + tap % axis.taps * axis.dilation) - i32(axis.padding);
    let last = i32(axis.length) - 1;
    if at >= 0 && at <= last { return u32(at); }
    return select(u32(select(2 * last - at, -at, at < 0)), PADDING, axis.reflects == 0u);
}

fn source_of(position: u32, tap: u32) -> u32 {
    let a = arguments;
    let time = Axis(a.frames, a.t_outputs, a.t_taps, a.t_stride, a.t_dilation, a.t_padding, a.t_reflects);
    let height = Axis(a.height, a.y_outputs, a.y_taps, a.y_stride, a.y_dilation, a.y_padding, a.y_reflects);
    let width = Axis(a.width, a.x_outputs, a.x_taps, a.x_stride, a.x_dilation, a.x_padding, a.x_reflects);
    let x = source_along(width, position, tap);
    let y = source_along(height, position / width.outputs, tap / width.taps);
    let frame = source_along(time, position / width.outputs / height.outputs, tap / width.taps / height.taps);
    return select((frame * height.length + y) * width.length + x, PADDING, max(frame, max(y, x)) == PADDING);
}

fn unfold(row: u32, thread: u32) {
    for (var tap = thread; tap < TAPS; tap += THREADS) { sources[tap] = source_of(arguments.first_output + row, tap); }
    workgroupBarrier();
    let columns = arguments.channels * TAPS;
    for (var column = thread; column < columns; column += THREADS) {
        let source = sources[column % TAPS];
        let within = source - arguments.first_input;
        if source == PADDING {
            set_output(row * columns + column, 0u);
        } else if within < arguments.inputs {
            set_output(row * columns + column, input(within * arguments.channels + column / TAPS));
        }
    }
}
