//! A forked process stands in for Firecracker. Its files differ from its image, so that each page
//! tells where it was mapped from.

use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use super::*;

const PAGE_BYTES: usize = 4096;
/// Like a guest of more than 3 GiB, it maps its image in two parts.
const PART_BYTES: usize = 6 * PAGE_BYTES;

/// Gives how the process ended, and the first byte of each of its pages.
async fn load(runs: &[(u64, u64, Option<usize>, u64)]) -> (io::Result<()>, ExitStatus, Vec<u8>) {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().canonicalize().unwrap();
    for (number, first) in [(0, 100), (1, 10), (2, 50)] {
        let pages = (first..first + 12).flat_map(|byte| [byte; PAGE_BYTES]);
        fs::write(folder.join(ram_name(number)), Vec::from_iter(pages)).unwrap();
    }
    let image = File::open(folder.join("ram")).unwrap();
    let ((order, mut orders), (report, reports)) = (io::pipe().unwrap(), io::pipe().unwrap());
    // SAFETY: the child makes only system calls, on its own memory.
    let pid = unsafe {
        let pid = libc::fork();
        if pid == 0 {
            libc::read(order.as_raw_fd(), [0u8].as_mut_ptr().cast(), 1);
            for offset in [0, i64::try_from(PART_BYTES).unwrap()] {
                let (none, protection) = (std::ptr::null_mut(), libc::PROT_READ | libc::PROT_WRITE);
                let fd = image.as_raw_fd();
                let part = libc::mmap(none, PART_BYTES, protection, libc::MAP_PRIVATE, fd, offset);
                for at in (0..PART_BYTES).step_by(PAGE_BYTES) {
                    libc::write(reports.as_raw_fd(), part.add(at), 1);
                }
            }
            libc::ioctl(-1, 0xae00);
            libc::_exit(0);
        }
        pid
    };
    let run = |&(start, len, file, offset): &(u64, u64, _, u64)| RamRun {
        start: start * PAGE,
        len: len * PAGE,
        file,
        offset: offset * PAGE,
    };
    let map = RamMap { files: vec![PathBuf::new(); 2], runs: runs.iter().map(run).collect() };
    let remapped = during_load(pid.cast_unsigned(), folder, &map).await;
    orders.write_all(&[0]).unwrap();
    let (outcome, mut status) = (remapped.await, 0);
    // SAFETY: `status` has room for the answer.
    assert_eq!(unsafe { libc::waitpid(pid, &mut status, 0) }, pid);
    let mut bytes = vec![0; usize::try_from(rustix::io::ioctl_fionread(&report).unwrap()).unwrap()];
    io::Read::read_exact(&mut &report, &mut bytes).unwrap();
    (outcome, ExitStatus::from_raw(status), bytes)
}

#[tokio::test]
async fn each_part_is_remapped_but_for_its_ends_and_a_failure_kills_the_process() {
    let runs = [(0, 12, Some(1), 0), (2, 1, None, 0), (4, 4, Some(2), 1), (9, 1, Some(0), 9)];
    let (outcome, status, pages) = load(&runs).await;
    assert!(outcome.is_ok() && status.success(), "{outcome:?}, {status}");
    assert_eq!(pages, [100, 11, 0, 13, 51, 105, 106, 54, 18, 109, 20, 111]);

    // No file reaches that far.
    let (outcome, status, pages) = load(&[runs[0], (2, 1, Some(2), u64::MAX / PAGE)]).await;
    assert_eq!(outcome.unwrap_err().raw_os_error(), Some(libc::EOVERFLOW));
    assert_eq!((status.signal(), pages), (Some(libc::SIGKILL), Vec::new()));
}
