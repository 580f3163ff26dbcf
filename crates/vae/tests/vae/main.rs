//! Both autoencoders against what diffusers computes.

mod audio;
mod configs;
mod video;

use dipper_golden::{Hardware, Rig, Suite};
use dipper_network::{Folder, Layout};
use dipper_stream::Precision;

/// A checkpoint in one layout, on one device, in one precision.
struct Bench {
    suite: Suite,
    folder: Folder,
    rig: Rig,
}

impl Bench {
    fn new(suite: Suite, layout: Layout, hardware: Hardware, precision: Precision) -> Self {
        Self { folder: suite.folder(layout), suite, rig: Rig::new(hardware, precision) }
    }

    fn fixture() -> Self {
        Self::new(Suite::fixture(), Layout::Diffusers, Hardware::Cpu, Precision::Exact)
    }

    fn is_exact(&self) -> bool {
        self.rig.precision == Precision::Exact
    }
}

fn in_both_precisions(suite: &Suite, layout: Layout, hardware: Hardware, body: fn(&mut Bench)) {
    for precision in [Precision::Exact, Precision::Native] {
        println!("{layout:?}, {precision:?}");
        body(&mut Bench::new(suite.clone(), layout, hardware, precision));
    }
}

/// Makes a module of tests for each body.
macro_rules! everywhere {
    ($($body:ident),* $(,)?) => {$(
        mod $body {
            use dipper_golden::{Hardware, Suite};
            use dipper_network::Layout;

            use crate::in_both_precisions;

            #[test]
            fn fixture() {
                in_both_precisions(&Suite::fixture(), Layout::Diffusers, Hardware::Cpu, super::$body);
            }

            #[test]
            #[ignore = "needs a Vulkan or Metal device"]
            fn fixture_on_gpu() {
                in_both_precisions(&Suite::fixture(), Layout::Diffusers, Hardware::Gpu, super::$body);
            }

            #[test]
            #[ignore = "needs ../shared"]
            fn shared() {
                for layout in [Layout::Diffusers, Layout::Original] {
                    in_both_precisions(&Suite::shared(), layout, Hardware::Cpu, super::$body);
                }
            }

            #[test]
            #[ignore = "needs ../shared"]
            fn shared_on_gpu() {
                for layout in [Layout::Diffusers, Layout::Original] {
                    in_both_precisions(&Suite::shared(), layout, Hardware::Gpu, super::$body);
                }
            }

            #[test]
            #[ignore = "needs a CUDA device"]
            fn fixture_on_cuda() {
                in_both_precisions(&Suite::fixture(), Layout::Diffusers, Hardware::Cuda, super::$body);
            }

            #[test]
            #[ignore = "needs ../shared and a CUDA device"]
            fn shared_on_cuda() {
                for layout in [Layout::Diffusers, Layout::Original] {
                    in_both_precisions(&Suite::shared(), layout, Hardware::Cuda, super::$body);
                }
            }
        }
    )*};
}
use everywhere;
