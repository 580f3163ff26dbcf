//! Kimi Delta Attention between its projections, in one kernel.

use dipper_ops::Result;
use dipper_ops::operations::Kda;

use super::delta_rule::{RECURRENCE, Recurrence};
use crate::Gpu;
use crate::kernel::Argument::{Constant, Number, Read, Write};
use crate::kernel::Kernel;

static KERNEL: Kernel = Kernel { entry: "kda", sources: &[RECURRENCE, include_str!("kda.wgsl")] };

pub fn record(gpu: &mut Gpu, kda: &Kda, exact: bool) -> Result<()> {
    let recurrence = Recurrence::new(&kda.rule, exact)?;
    for batch in recurrence.batches(gpu) {
        let arguments = [
            ("TAPS", Constant(kda.taps[0].width())),
            ("query_taps", Read(kda.taps[0])),
            ("key_taps", Read(kda.taps[1])),
            ("value_taps", Read(kda.taps[2])),
            ("history", Write(kda.history)),
            ("query", Read(batch.of(kda.rule.query))),
            ("key", Read(batch.of(kda.rule.key))),
            ("value", Read(batch.of(kda.rule.value))),
            ("norm", Read(kda.norm)),
            ("gate", Read(batch.of(kda.gate))),
            ("output", Write(batch.of(kda.output))),
            ("epsilon", Number(kda.epsilon)),
        ];
        gpu.launch(&KERNEL, recurrence.grid(&batch), &[&arguments, &recurrence.arguments(&batch)])?;
    }
    Ok(())
}
