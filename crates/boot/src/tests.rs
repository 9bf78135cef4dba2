//! `prepare` as a whole. The VMM crate's tests boot what it makes.

use std::process::Command;

use super::*;

pub(crate) fn shared_cache() -> Config {
    let cache = std::env::var_os("ORTET_TEST_CACHE").unwrap_or("/var/cache/ortet-test".into());
    let cache_dir = Some(Path::new(&cache).join("kernel"));
    Config { cache_dir, ..Config::default() }
}

#[test]
fn nodes_that_start_at_once_share_one_kernel() {
    let dirs = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let agents: [&[u8]; 3] = [b"one agent", b"one agent", b"another"];
    let [first, second, third] = std::thread::scope(|scope| {
        let start = |node: usize| {
            let (dir, agent) = (dirs[node].path(), agents[node]);
            scope.spawn(move || prepare(&shared_cache(), dir, agent).unwrap())
        };
        [0, 1, 2].map(start).map(|thread| thread.join().unwrap())
    });
    assert_eq!(first.kernel, third.kernel);
    assert_eq!(first.id, second.id);
    assert_ne!(first.id, third.id);

    let listing =
        Command::new("/sbin/debugfs").args(["-R", "ls"]).arg(first.modules_image).output();
    let listing = String::from_utf8(listing.unwrap().stdout).unwrap();
    for name in ["modules.dep", "modules.alias", "modules.builtin", "kernel"] {
        assert!(listing.split_whitespace().any(|word| word == name), "no {name} in {listing}");
    }
}

#[test]
fn a_new_agent_replaces_the_old_initramfs() {
    let dir = tempfile::tempdir().unwrap();
    let old = prepare(&shared_cache(), dir.path(), b"old").unwrap();
    let new = prepare(&shared_cache(), dir.path(), b"new").unwrap();
    assert!(!old.initramfs.exists() && new.initramfs.exists());
}

#[test]
fn a_kernel_without_its_modules_is_refused() {
    let dir = tempfile::tempdir().unwrap();
    let config = Config { kernel: Some("/boot/vmlinuz".into()), ..Config::default() };
    assert!(matches!(prepare(&config, dir.path(), b""), Err(Error::Conflict)));
}

#[test]
fn a_named_kernel_is_used_without_a_package() {
    let dir = tempfile::tempdir().unwrap();
    let modules = dir.path().join("6.99-custom");
    fs::create_dir(&modules).unwrap();
    let built_in = "virtio_mmio.ko\nvirtio_blk.ko\nvirtio_net.ko\next4.ko\n";
    fs::write(modules.join("modules.builtin"), built_in).unwrap();
    let named = |kernel| {
        let config =
            Config { kernel: Some(kernel), modules: Some(modules.clone()), ..<_>::default() };
        prepare(&config, &dir.path().join("boot"), b"")
    };

    let error = named("/bin/sh".into()).unwrap_err().to_string();
    assert!(error.contains("/bin/sh") && error.contains("CONFIG_PVH"), "{error}");
    let elf = prepare(&shared_cache(), dir.path(), b"").unwrap().kernel;
    assert_eq!(named(elf).unwrap().release, "6.99-custom");
}
