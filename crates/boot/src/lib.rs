//! The guest's kernel, initramfs and module disk.
