//! Freezes a cgroup, and arranges for the call of each thread to go on.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, Instant};

use crate::call::{self, Call, EINTR, ERESTART_RESTARTBLOCK, ERESTARTNOHAND, Ending, Registers};
use crate::calls::Calls;
use crate::error::{Error, Result};
use crate::group::Group;
use crate::locks::Lock;
use crate::memory::Memory;
use crate::plan::{Interrupted, Plan};
use crate::procfs::{Status, has_ended};
use crate::sleep::Clocks;
use crate::stub::{self, Slot};
use crate::survey::{Obstacle, Reason, Survey};
use crate::terminal;
use crate::tracee::{Tracee, failure, on_tracer_thread};

/// The number of `close` for a 32-bit thread. It has had its effect even if it gives `EINTR`.
const CLOSE_32: u64 = 6;

/// Fixes up every thread that it can, even after an obstacle, since the freeze has interrupted them
/// all.
pub fn fix_up(
    group: Group,
    survey: &Survey,
    timeout: Duration,
) -> Result<(Calls, Option<Obstacle>)> {
    on_tracer_thread(|| {
        let mut fixer = Fixer { group, survey, thawed: false, obstacle: None, failure: None };
        let mut clocks = Clocks::new(Instant::now());
        group.set_frozen(true)?;
        let settled = group.wait_until_frozen(timeout)?;
        let mut processes = fixer.seize_all(settled, &mut clocks)?;
        for threads in processes.values_mut() {
            fixer.fix_up_process(threads);
        }
        let mut calls = Calls::default();
        for StoppedThread { tracee, status, .. } in processes.values().flatten() {
            if let Ok(registers) = tracee.registers() {
                calls.note(tracee.thread, status, &registers);
            }
        }
        for StoppedThread { tracee, status, .. } in
            processes.values().filter_map(|threads| threads.first())
        {
            calls.locks.extend(Lock::all(tracee.thread, status));
        }
        if fixer.thawed {
            group.set_frozen(true)?;
        }
        drop(processes);
        fixer.failure.map_or(Ok((calls, fixer.obstacle)), Err)
    })
}

struct Fixer<'a> {
    group: Group<'a>,
    survey: &'a Survey,
    /// Whether only our tracing holds the threads now, so that one can make a call for us.
    thawed: bool,
    obstacle: Option<Obstacle>,
    failure: Option<Error>,
}

/// A thread that has stopped for us.
struct StoppedThread {
    tracee: Tracee,
    status: Status,
    slept: Option<Duration>,
    stopped: bool,
}

impl Fixer<'_> {
    /// Gives the threads of each process. `settled` tells whether all of them reached the freezer.
    fn seize_all(
        &mut self,
        settled: bool,
        clocks: &mut Clocks,
    ) -> Result<BTreeMap<i32, Vec<StoppedThread>>> {
        let mut seized = Vec::new();
        for thread in self.group.threads()? {
            let Some(status) = Status::of(thread)? else { continue };
            match status.state {
                _ if status.traced => self.refuse(&status, Reason::Traced),
                'D' | 'R' if !settled => self.refuse(&status, Reason::DoesNotStop),
                // The parent counts as frozen, but cannot stop for us until the child lets it go.
                'D' => self.refuse(&status, Reason::InVfork),
                _ => {
                    let sleeper = self.survey.sleepers.get(&thread);
                    let slept = sleeper.and_then(|sleeper| sleeper.slept(thread, clocks));
                    match Tracee::seize(thread) {
                        Ok(tracee) => {
                            seized.push(StoppedThread { tracee, status, slept, stopped: false })
                        }
                        Err(error) => self.fail(thread, error),
                    }
                }
            }
        }
        let mut processes = BTreeMap::<_, Vec<_>>::new();
        for held in seized {
            match held.tracee.wait() {
                Ok(stopped) => {
                    processes
                        .entry(held.status.process)
                        .or_default()
                        .push(StoppedThread { stopped, ..held });
                }
                Err(error) if error.kind() == io::ErrorKind::TimedOut => {
                    self.refuse(&held.status, Reason::DoesNotStop);
                }
                Err(error) => self.fail(held.tracee.thread, error),
            }
        }
        Ok(processes)
    }

    fn fix_up_process(&mut self, threads: &mut [StoppedThread]) {
        let memory = Memory::of(threads[0].tracee.thread);
        let mut free_slots = None;
        for held in &mut *threads {
            // The thread has stopped for us, so what fails now is in its own memory.
            if let Err(error) = self.fix_up_thread(held, &memory, &mut free_slots)
                && let Some(error) = failure(held.tracee.thread, error)
            {
                self.refuse(&held.status, Reason::Unmendable(error));
            }
        }
        let is_in_call = |held: &&mut StoppedThread| {
            let registers = held.tracee.registers().ok().filter(call::is_64_bit);
            registers.is_some_and(|registers| Call::ending_in(&registers).is_some())
        };
        let aliases = terminal::aliases(threads[0].status.process, threads[0].tracee.thread);
        for alias in aliases {
            let Some(held) = threads.iter_mut().find(is_in_call) else { break };
            // If this fails, the dump is refused, and says why.
            let _ = self.thaw().and_then(|()| alias.replace(&mut held.tracee, &memory));
        }
    }

    /// Lets a thread make a call for us.
    fn thaw(&mut self) -> io::Result<()> {
        match std::mem::replace(&mut self.thawed, true) {
            true => Ok(()),
            false => self.group.set_frozen(false).map_err(io::Error::other),
        }
    }

    fn fix_up_thread(
        &mut self,
        held: &mut StoppedThread,
        memory: &Memory,
        free_slots: &mut Option<Vec<Slot>>,
    ) -> io::Result<()> {
        let mut registers = held.tracee.registers()?;
        if !call::is_64_bit(&registers) {
            self.refuse(&held.status, Reason::Is32Bit);
            return repeat_32_bit_call(held, registers);
        }
        let Some(thread) = self.interrupted(held, memory, &mut registers) else { return Ok(()) };
        let (call, returns) = (thread.call, registers.rip);
        let (next, address) = match thread.plan() {
            Plan::Leave => return Ok(()),
            Plan::Repeat => (call, returns),
            Plan::Insist => {
                registers.rax = call::ERESTARTNOINTR.cast_unsigned();
                return held.tracee.set_registers(&registers);
            }
            Plan::Finish(rest) => match Slot::at(returns, memory) {
                // Waiting for a socket takes a separate call, `poll`, after which the original call
                // is made again.
                Some(slot) if rest.ending != Ending::WhenReady => {
                    (slot.go_on(memory, &rest)?, returns)
                }
                _ => {
                    // The thread needs a `syscall` instruction behind it to map an area.
                    held.tracee.set_registers(&registers)?;
                    match self.take_slot(&mut held.tracee, memory, free_slots) {
                        Ok(slot) => (slot.begin(memory, call, returns, &rest)?, slot.resume()),
                        Err(error) if has_ended(&error) => return Ok(()),
                        Err(error) if matches!(rest.ending, Ending::Sum(_)) => {
                            self.refuse(&held.status, Reason::NoStub(error));
                            return Ok(());
                        }
                        // Without a stub the timeout starts over. The call then ends late, which is
                        // still correct.
                        Err(_) => (call, returns),
                    }
                }
            },
        };
        next.interrupt_at(address, &mut registers);
        held.tracee.set_registers(&registers)
    }

    /// The call that the thread is coming out of. For `restart_syscall`, it is the call that is
    /// being restarted.
    fn interrupted<'a>(
        &mut self,
        held: &StoppedThread,
        memory: &'a Memory,
        registers: &mut Registers,
    ) -> Option<Interrupted<'a>> {
        let StoppedThread { ref tracee, ref status, slept, stopped } = *held;
        if call::is_about_to_repeat(registers, libc::SYS_restart_syscall) {
            registers.orig_rax = registers.rax;
            (registers.rip, registers.rax) = (registers.rcx, ERESTART_RESTARTBLOCK.cast_unsigned());
        }
        let (call, result) = Call::ending_in(registers)?;
        let (process, thread) = (status.process, tracee.thread);
        let mut interrupted = Interrupted { process, thread, memory, call, result, slept, stopped };
        if interrupted.is_in_restart_syscall() {
            let sleeper = self.survey.sleepers.get(&thread).filter(|it| it.call == call);
            let slept_in = sleeper.and_then(|sleeper| sleeper.kernel_function.as_deref());
            let number = match Slot::at(registers.rip, memory) {
                Some(slot) => slot.own_number(memory),
                None => interrupted.restarted_call(registers.rip, slept_in),
            };
            let Some(number) = number else {
                self.refuse(status, Reason::UnknownCall);
                return None;
            };
            interrupted.call.number = number;
        }
        Some(interrupted)
    }

    fn take_slot(
        &mut self,
        tracee: &mut Tracee,
        memory: &Memory,
        free_slots: &mut Option<Vec<Slot>>,
    ) -> io::Result<Slot> {
        let slots = match free_slots {
            Some(slots) => slots,
            None => free_slots.insert(stub::free_slots(tracee.thread, memory)?),
        };
        loop {
            if let Some(slot) = slots.pop() {
                return Ok(slot);
            }
            self.thaw()?;
            *slots = stub::new_slots(tracee, memory)?;
        }
    }

    /// Of all obstacles, keeps the one that is least likely to go away by itself.
    fn refuse(&mut self, status: &Status, reason: Reason) {
        if self.obstacle.as_ref().is_none_or(|it| it.reason.may_pass() && !reason.may_pass()) {
            self.obstacle = Some(Obstacle::new(status, reason));
        }
    }

    fn fail(&mut self, thread: i32, error: io::Error) {
        self.failure = self.failure.take().or_else(|| failure(thread, error));
    }
}

/// There is no stub for a 32-bit thread, but it can at least be spared an `EINTR`.
fn repeat_32_bit_call(held: &StoppedThread, mut registers: Registers) -> io::Result<()> {
    let in_call = registers.orig_rax.cast_signed() >= 0 && registers.orig_rax != CLOSE_32;
    if in_call && !held.stopped && registers.rax.cast_signed() == EINTR {
        registers.rax = ERESTARTNOHAND.cast_unsigned();
        held.tracee.set_registers(&registers)?;
    }
    Ok(())
}
