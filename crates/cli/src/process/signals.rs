//! Takes signals one at a time, with no handlers, and starts children with them as we found them.

use std::io;
use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::null_mut;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use libc::{c_int, pid_t, siginfo_t, sigset_t};

/// The signals that ask a job to end.
const ENDING: [c_int; 4] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGQUIT];

/// Not if it was ignored when we started, as SIGHUP is under `nohup`.
pub(super) fn asks_to_end(signal: c_int) -> bool {
    ENDING.contains(&signal) && !is_ignored(signal)
}

/// A container's first process gets only the signals that it handles or blocks. This makes it end at
/// those that would end any other.
pub fn end_at_signals_as_pid_1() -> io::Result<()> {
    let signals = ENDING
        .into_iter()
        .filter(|it| std::process::id() == 1 && asks_to_end(*it));
    for signal in signals {
        signal_hook::flag::register_conditional_shutdown(
            signal,
            128 + signal,
            Arc::new(true.into()),
        )?;
    }
    Ok(())
}

/// Rust's runtime ignores SIGPIPE before `main`, and gives children the default whatever we had.
static SIGPIPE_WAS_IGNORED: AtomicBool = AtomicBool::new(false);

#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        SIGPIPE_WAS_IGNORED.store(is_ignored(libc::SIGPIPE), Relaxed);
    }
    note
};

fn is_ignored(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid sigaction, and a null action only reads the present one.
    unsafe {
        let mut action: libc::sigaction = zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

pub(super) fn is_pending(signal: c_int) -> bool {
    // SAFETY: zeroes are a valid sigset_t, and the pointer is to a local.
    unsafe {
        let mut pending = zeroed();
        libc::sigpending(&mut pending);
        libc::sigismember(&pending, signal) == 1
    }
}

pub(super) fn all_but(signals: &[c_int]) -> sigset_t {
    // SAFETY: zeroes are a valid sigset_t, and the pointer is to a local.
    unsafe {
        let mut set = zeroed();
        libc::sigfillset(&mut set);
        for signal in signals {
            libc::sigdelset(&mut set, *signal);
        }
        set
    }
}

fn set_of(signals: impl IntoIterator<Item = c_int>) -> sigset_t {
    // SAFETY: zeroes are an empty sigset_t, and the pointer is to a local.
    unsafe {
        let mut set = zeroed();
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// A signal that has been taken.
pub(super) struct Signal(siginfo_t);

impl Signal {
    /// Takes a blocked signal, if it is pending or comes in this time.
    pub(super) fn take(number: c_int, time: Duration) -> Option<Self> {
        Self::take_any(&set_of([number]), time)
    }

    fn take_any(set: &sigset_t, time: Duration) -> Option<Self> {
        let time = libc::timespec {
            tv_sec: time.as_secs() as i64,
            tv_nsec: time.subsec_nanos().into(),
        };
        // SAFETY: zeroes are a valid siginfo_t, and every pointer is valid for the call.
        unsafe {
            let mut info = zeroed();
            (libc::sigtimedwait(set, &mut info, &time) > 0).then_some(Self(info))
        }
    }

    pub(super) fn number(&self) -> c_int {
        self.0.si_signo
    }

    /// 0 for the kernel.
    pub(super) fn sender(&self) -> pid_t {
        // SAFETY: the field is a plain number, whichever member of the union was written.
        unsafe { self.0.si_pid() }
    }

    /// The terminal sends these to a whole process group. A hangup goes to the session's leader.
    pub(super) fn is_from_the_keyboard(&self) -> bool {
        let keys = [libc::SIGINT, libc::SIGQUIT, libc::SIGTSTP];
        self.0.si_code == libc::SI_KERNEL && keys.contains(&self.number())
    }

    /// Sends it on, with its value if it has one.
    pub(super) fn send_to(&self, pid: pid_t) {
        if self.0.si_code == libc::SI_QUEUE {
            // SAFETY: a queued signal has a value, which the kernel only copies.
            unsafe { libc::sigqueue(pid, self.number(), self.0.si_value()) };
        } else {
            super::tree::send(pid, self.number());
        }
    }
}

/// Stops this process by a signal that it holds, and returns once it is continued.
pub(super) fn stop_by(signal: c_int) {
    let set = set_of([signal]);
    // SAFETY: the set is valid for reading, and the old mask may be null.
    unsafe {
        libc::signal(signal, libc::SIG_DFL);
        libc::raise(signal);
        libc::sigprocmask(libc::SIG_UNBLOCK, &set, null_mut());
        libc::sigprocmask(libc::SIG_BLOCK, &set, null_mut());
    }
}

/// Starts a thread that takes no signal, so that the main thread gets them all. If there can be no
/// thread, `work` is dropped.
pub fn spawn_thread(work: impl FnOnce() + Send + 'static) {
    // SAFETY: zeroes are a valid sigset_t, and every pointer is to a local.
    unsafe {
        let mut mask = zeroed();
        libc::pthread_sigmask(libc::SIG_BLOCK, &all_but(&[]), &mut mask);
        let _ = std::thread::Builder::new().spawn(work);
        libc::pthread_sigmask(libc::SIG_SETMASK, &mask, null_mut());
    }
}

/// How signals were set up when we started, which is how the first hold found them.
static INHERITED: OnceLock<Inherited> = OnceLock::new();

#[derive(Clone, Copy)]
struct Inherited {
    mask: sigset_t,
    on_child: libc::sighandler_t,
}

impl Inherited {
    fn restore(&self) {
        // SAFETY: both values came from the kernel, and the mask is valid for reading.
        unsafe {
            libc::signal(libc::SIGCHLD, self.on_child);
            libc::sigprocmask(libc::SIG_SETMASK, &self.mask, null_mut());
        }
    }
}

/// Signals wait for us to take them, for as long as this lives.
pub struct HeldSignals {
    held: sigset_t,
    /// Those that are thrown away at the end.
    discarded: sigset_t,
    /// As it was before this hold, and before any.
    before: Inherited,
    inherited: Inherited,
}

impl HeldSignals {
    fn hold(held: sigset_t) -> Self {
        // SAFETY: zeroes are a valid sigset_t, and every pointer is to a local.
        let before = unsafe {
            let mut mask = zeroed();
            libc::sigprocmask(libc::SIG_BLOCK, &held, &mut mask);
            // An ignored SIGCHLD would throw the exit status away.
            let on_child = libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            Inherited { mask, on_child }
        };
        Self {
            held,
            discarded: held,
            before,
            inherited: *INHERITED.get_or_init(|| before),
        }
    }

    /// One that asks to end is still pending when the result is dropped.
    pub(super) fn hold_all_but(signals: &[c_int]) -> Self {
        let mut wide = Self::hold(all_but(signals));
        wide.discarded = all_but(&[signals, &ENDING].concat());
        wide
    }

    /// Only those that ask a job to end. Any other still does what it would by default.
    pub fn hold_those_that_end() -> Self {
        Self::hold(set_of(ENDING.into_iter().filter(|it| asks_to_end(*it))))
    }

    /// Holds all the others too.
    pub(super) fn widened(&self) -> Self {
        Self::hold_all_but(&[])
    }

    /// Ends the hold, and lets a signal that is pending do what it does by default.
    pub fn release(mut self) {
        self.discarded = set_of([]);
    }

    pub(super) fn is_told_to_end(&self) -> bool {
        ENDING
            .into_iter()
            .any(|it| asks_to_end(it) && is_pending(it))
    }

    pub fn next_number(&self, time: Duration) -> Option<c_int> {
        Some(self.next_within(time)?.number())
    }

    /// Starts `command` with signals as we found them.
    pub(super) fn spawn(&self, command: &mut Command) -> io::Result<pid_t> {
        let inherited = self.inherited;
        // SAFETY: the closure makes only async-signal-safe system calls.
        unsafe {
            command.pre_exec(move || {
                inherited.restore();
                if SIGPIPE_WAS_IGNORED.load(Relaxed) {
                    libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                }
                // We cannot pass a SIGKILL on, so the kernel must.
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        Ok(command.spawn()?.id() as pid_t)
    }

    pub(super) fn next_within(&self, time: Duration) -> Option<Signal> {
        Signal::take_any(&self.held, time)
    }
}

impl Drop for HeldSignals {
    fn drop(&mut self) {
        // One that arrived as the command ended was meant for it, and must not cost the report.
        while Signal::take_any(&self.discarded, Duration::ZERO).is_some() {}
        self.before.restore();
    }
}
