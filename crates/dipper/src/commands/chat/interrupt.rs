//! Lets Ctrl-C stop an answer. Other signals, and Ctrl-C at other times, do what they always do.

use std::sync::atomic::{AtomicBool, Ordering};

static IS_PRESSED: AtomicBool = AtomicBool::new(false);

/// Catches Ctrl-C for as long as it lives.
pub struct Interrupt {
    #[cfg(unix)]
    earlier: libc::sighandler_t,
}

impl Interrupt {
    #[cfg(unix)]
    pub fn catch() -> Self {
        extern "C" fn note_press(_: libc::c_int) {
            IS_PRESSED.store(true, Ordering::Relaxed);
        }
        IS_PRESSED.store(false, Ordering::Relaxed);
        // SAFETY: the handler only stores to an atomic, which a signal handler may do.
        Self { earlier: unsafe { libc::signal(libc::SIGINT, note_press as *const () as libc::sighandler_t) } }
    }

    #[cfg(not(unix))]
    pub fn catch() -> Self {
        IS_PRESSED.store(false, Ordering::Relaxed);
        // It fails from the second time on, when the first handler still serves.
        let _ = ctrlc::set_handler(|| IS_PRESSED.store(true, Ordering::Relaxed));
        Self {}
    }

    pub fn has_come(&self) -> bool {
        IS_PRESSED.load(Ordering::Relaxed)
    }
}

#[cfg(unix)]
impl Drop for Interrupt {
    fn drop(&mut self) {
        // SAFETY: it puts back what `signal` gave.
        unsafe { libc::signal(libc::SIGINT, self.earlier) };
    }
}
