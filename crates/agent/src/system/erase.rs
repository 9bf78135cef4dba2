//! Removes files so that root in a sandbox cannot find their content on the disk's device.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Read};
use std::path::Path;

use rustix::fs::{SeekFrom, seek};

/// This blocks.
pub fn erase(path: &Path) -> io::Result<()> {
    let is_folder = match fs::symlink_metadata(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        found => found?.is_dir(),
    };
    overwrite(path)?;
    // The kernel would never write the zeros of a file that is gone.
    rustix::fs::syncfs(File::open(path.parent().unwrap_or(path))?)?;
    if is_folder { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

fn overwrite(path: &Path) -> io::Result<()> {
    let found = fs::symlink_metadata(path)?;
    if found.is_dir() {
        return fs::read_dir(path)?.try_for_each(|entry| overwrite(&entry?.path()));
    }
    if found.is_file() {
        let (mut file, mut end) = (File::options().write(true).open(path)?, 0);
        while let Ok(start) = seek(&file, SeekFrom::Data(end)) {
            end = seek(&file, SeekFrom::Hole(start))?;
            seek(&file, SeekFrom::Start(start))?;
            io::copy(
                &mut io::BufReader::with_capacity(1 << 20, io::repeat(0).take(end - start)),
                &mut file,
            )?;
        }
    }
    Ok(())
}
