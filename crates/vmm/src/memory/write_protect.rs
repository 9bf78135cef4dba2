//! Finds written pages with the kernel's help, at a cost that follows what was written.
//!
//! RAM is registered with a userfaultfd for asynchronous write-protection: a write clears a page's
//! protection without waking anyone. `PAGEMAP_SCAN` lists such pages and protects them again.
//!
//! Registration waits for the first capture. It turns off fault-around, which a fresh clone needs
//! most, and until then every anonymous page counts as written anyway.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use rustix::mm::{UserfaultfdFlags, userfaultfd};

use super::{Memory, Region, Runs, Tracker};
use crate::process::reopen_path;
use crate::{HeadStart, Pages};

/// Where the shim leaves the userfaultfd that it made inside the VMM.
const USERFAULTFD: i32 = 9;

const UFFD_USER_MODE_ONLY: u32 = 1;
const UFFD_API: u64 = 0xaa;
const UFFD_FEATURE_WP_ASYNC: u64 = 1 << 15;
const UFFDIO_API: libc::Ioctl = 0xc018_aa3f;
const UFFDIO_REGISTER: libc::Ioctl = 0xc020_aa00;
const UFFDIO_REGISTER_MODE_WP: u64 = 2;
const PAGEMAP_SCAN: libc::Ioctl = 0xc060_6610;
const PM_SCAN_WP_MATCHING: u64 = 1;
const PM_SCAN_CHECK_WPASYNC: u64 = 2;
const PAGE_IS_WRITTEN: u64 = 1 << 1;
const PAGE_IS_PRESENT: u64 = 1 << 3;
const PAGE_IS_SWAPPED: u64 = 1 << 4;

/// The kernel's `struct pm_scan_arg`.
#[repr(C)]
struct Scan {
    size: u64,
    flags: u64,
    start: u64,
    end: u64,
    walk_end: u64,
    vec: u64,
    vec_len: u64,
    max_pages: u64,
    category_inverted: u64,
    category_mask: u64,
    category_anyof_mask: u64,
    return_mask: u64,
}

pub(crate) struct WriteProtector {
    registered: bool,
    /// Whether pages are protected that no stored capture is known to hold.
    tracking_incomplete: bool,
    /// Written, protected again, and not yet committed.
    pending: Runs,
    /// How many searches have begun.
    searches: u64,
}

impl WriteProtector {
    /// `adopted` says that an earlier server may have protected pages.
    pub(crate) fn new(adopted: bool) -> Self {
        Self {
            registered: false,
            tracking_incomplete: adopted,
            pending: Runs::default(),
            searches: 0,
        }
    }
}

impl Tracker for WriteProtector {
    fn search(&mut self, memory: &Memory, head_start: &mut HeadStart) -> io::Result<()> {
        if head_start.search != self.searches {
            *head_start = HeadStart::default();
            head_start.lacking = self.pending.clone();
        }
        self.searches += 1;
        if !self.registered {
            register(memory)?;
            self.registered = true;
        }
        // A scan that fails half-way has protected pages without telling us which.
        let was_lost = std::mem::replace(&mut self.tracking_incomplete, true);
        let mut written = if was_lost { memory.anonymous()? } else { Runs::default() };
        let pagemap = memory.pagemap()?;
        for region in &memory.regions {
            written.add(memory.anonymous_among(&pagemap, &scan(&pagemap, region)?)?);
        }
        self.pending.add(written.clone());
        self.tracking_incomplete = false;
        head_start.lacking.add(written);
        head_start.search = self.searches;
        Ok(())
    }

    fn capture(&mut self, memory: &Memory, mut head_start: HeadStart) -> io::Result<Pages> {
        self.search(memory, &mut head_start)?;
        Ok(Pages::new(head_start.catch_up(memory)?.copied))
    }

    fn commit(&mut self) {
        self.pending = Runs::default();
    }
}

/// Whether this host can track writes this way.
pub(crate) fn write_protection_works() -> bool {
    let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
    // SAFETY: no memory is registered with it.
    unsafe { userfaultfd(flags) }.is_ok_and(|fd| handshake(&fd).is_ok())
}

fn handshake(userfaultfd: &OwnedFd) -> io::Result<usize> {
    // SAFETY: this is the layout of `struct uffdio_api`.
    unsafe { ioctl(userfaultfd, UFFDIO_API, &mut [UFFD_API, UFFD_FEATURE_WP_ASYNC, 0]) }
}

fn register(memory: &Memory) -> io::Result<()> {
    let userfaultfd = memory.vmm.take_fd(USERFAULTFD)?;
    if std::fs::read_link(reopen_path(&userfaultfd))?.as_os_str() != "anon_inode:[userfaultfd]" {
        return Err(io::Error::other("the VMM has no userfaultfd"));
    }
    // It is refused if an earlier server has done it. If nobody has, what follows is refused too.
    let _ = handshake(&userfaultfd);
    for Region { image, address } in &memory.regions {
        let mut range = [*address, image.end - image.start, UFFDIO_REGISTER_MODE_WP, 0];
        // SAFETY: this is the layout of `struct uffdio_register`.
        unsafe { ioctl(&userfaultfd, UFFDIO_REGISTER, &mut range) }?;
    }
    Ok(())
}

/// Lists a region's pages that are not protected, and protects them. Those that the guest has only
/// read since the last scan are among them. The kernel could leave these out, but would look up
/// every mapped page to do so, which takes twenty times as long.
fn scan(pagemap: &File, Region { image, address }: &Region) -> io::Result<Runs> {
    // Each is a `struct page_region`: start, end and categories.
    let mut found = vec![[0u64; 3]; 4096];
    let mut scan = Scan {
        size: size_of::<Scan>() as u64,
        flags: PM_SCAN_WP_MATCHING | PM_SCAN_CHECK_WPASYNC,
        start: *address,
        end: address + (image.end - image.start),
        walk_end: 0,
        vec: 0,
        vec_len: found.len() as u64,
        max_pages: 0,
        category_inverted: 0,
        category_mask: PAGE_IS_WRITTEN,
        category_anyof_mask: PAGE_IS_PRESENT | PAGE_IS_SWAPPED,
        return_mask: PAGE_IS_WRITTEN,
    };
    let offset = |at: u64| at - address + image.start;
    let mut runs = Runs::default();
    while scan.start < scan.end {
        scan.vec = found.as_mut_ptr() as u64;
        // SAFETY: `scan` is a `struct pm_scan_arg` whose `vec` has room for `vec_len` regions.
        let count = unsafe { ioctl(pagemap, PAGEMAP_SCAN, &mut scan) }?;
        // The kernel may have walked past `walk_end`, so the next call can find lower pages.
        runs.add(Runs(
            found[..count].iter().map(|[from, to, _]| offset(*from)..offset(*to)).collect(),
        ));
        if scan.walk_end <= scan.start {
            return Err(io::Error::other("the scan for written pages makes no progress"));
        }
        scan.start = scan.walk_end;
    }
    Ok(runs)
}

/// # Safety
///
/// `argument` must be what `request` takes.
unsafe fn ioctl<T>(fd: &impl AsRawFd, request: libc::Ioctl, argument: &mut T) -> io::Result<usize> {
    // SAFETY: the caller's promise.
    let status = unsafe { libc::ioctl(fd.as_raw_fd(), request, std::ptr::from_mut(argument)) };
    usize::try_from(status).map_err(|_| io::Error::last_os_error())
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Barrier;
    use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

    use super::*;
    use crate::memory::PAGE_BYTES;

    /// With every other page written, a scan takes the kernel several batches.
    const PAGES: usize = 3000;

    #[test]
    fn no_page_that_is_written_during_a_scan_is_missed() {
        if !write_protection_works() {
            let mut stderr = io::stderr();
            return writeln!(stderr, "SKIPPED: a test of write protection, which needs Linux 6.7")
                .unwrap();
        }
        let bytes: Vec<_> = (0..(PAGES + 1) * PAGE_BYTES).map(|_| AtomicU8::new(1)).collect();
        let pages = &bytes[bytes.as_ptr().align_offset(PAGE_BYTES)..][..PAGES * PAGE_BYTES];
        let region = Region { image: 0..pages.len() as u64, address: pages.as_ptr() as u64 };
        let flags = UserfaultfdFlags::from_bits_retain(UFFD_USER_MODE_ONLY);
        // SAFETY: asynchronous write protection changes no content, and blocks no thread.
        let tracker = unsafe { userfaultfd(flags | UserfaultfdFlags::CLOEXEC) }.unwrap();
        handshake(&tracker).unwrap();
        let mut range = [region.address, region.image.end, UFFDIO_REGISTER_MODE_WP, 0];
        // SAFETY: this is the layout of `struct uffdio_register`.
        unsafe { ioctl(&tracker, UFFDIO_REGISTER, &mut range) }.unwrap();
        let pagemap = File::open("/proc/self/pagemap").unwrap();
        let write = |page: usize| pages[page * PAGE_BYTES].store(2, Relaxed);

        scan(&pagemap, &region).unwrap();
        for _ in 0..50 {
            (0..PAGES).step_by(2).for_each(write);
            let start = Barrier::new(2);
            let mut found = std::thread::scope(|scope| {
                scope.spawn(|| {
                    start.wait();
                    (1..PAGES).step_by(2).rev().for_each(write);
                });
                start.wait();
                scan(&pagemap, &region).unwrap()
            });
            found.add(scan(&pagemap, &region).unwrap());
            assert_eq!(found.bytes(), region.image.end);
        }
    }
}
