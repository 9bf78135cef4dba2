//! The confined process by itself, for this crate's tests. `ortet` has it as a hidden command.

fn main() -> std::process::ExitCode {
    ortet_diskreader::serve()
}
