//! The overlaybd layer format.
