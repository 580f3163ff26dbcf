//! Every kernel compiles for every architecture. This needs no GPU:
//!
//! `tools/emulator/run --nvrtc FOLDER cargo test --release -p dipper-cuda -- --ignored compile::`
//!
//! The emulator's driver checks the shared memory of each launch, static and dynamic, and launches nothing.

use std::sync::{Mutex, PoisonError};

use dipper_ops::Arithmetic::{Exact, Fast};
use dipper_ops::cases::{self, Case, Size};

use super::open;
use super::table::try_cases;
use crate::Cuda;
use crate::libraries::nvrtc;

fn emulate(architecture: u32) {
    crate::libraries::load_driver().unwrap();
    // SAFETY: that is the function's type, and no other test is using the device.
    unsafe {
        let set = cudarc::driver::sys::culib().get::<unsafe extern "C" fn(u32)>("emulate_architecture");
        set.expect("this test needs the emulator's driver")(architecture);
    }
}

fn compile_all(is_hurried: bool) {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let launch = |case: &Case, cuda: &mut Cuda| case.rehearse(cuda).map_err(|error| error.to_string());
    for architecture in [80, 86, 89, 90, 120] {
        println!("sm_{architecture}");
        emulate(architecture);
        for arithmetic in [Exact, Fast] {
            let mut table = cases::table(arithmetic);
            table.retain(|case| case.size != Size::Huge);
            let open = || {
                let mut cuda = open(arithmetic, None);
                if is_hurried {
                    cuda.launcher.compiler.hurry();
                }
                cuda
            };
            try_cases(&table, open, launch);
        }
    }
    let [mut major, mut minor] = [0; 2];
    // SAFETY: the call writes two integers.
    let _ = unsafe { nvrtc::nvrtcVersion(&mut major, &mut minor) };
    assert!(minor < 100, "NVRTC {major}.{minor} is the emulator's; give it --nvrtc");
}

#[test]
#[ignore = "needs NVRTC and the emulator's driver"]
fn every_variant_compiles_for_every_architecture_unoptimised() {
    compile_all(true);
}

#[test]
#[ignore = "needs NVRTC and the emulator's driver"]
fn every_variant_compiles_for_every_architecture_as_users_compile_it() {
    compile_all(false);
}
