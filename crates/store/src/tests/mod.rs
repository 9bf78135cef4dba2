mod azurite;
mod copies;
mod feed;
pub(crate) mod fleet;
mod isolation;
mod lazy;
mod metadata;
mod pins;
mod read_path;
mod repository;
mod seaweed;
mod settings;
mod stand_in;
mod stores;

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use tempfile::TempDir;

use crate::compact::plan;
use crate::{Error, Images, Layer, Layers, Stack};

const SIZE: u64 = 4 << 20;

fn folder() -> (TempDir, Layers) {
    let dir = TempDir::new().unwrap();
    let layers = Layers::open(dir.path()).unwrap();
    (dir, layers)
}

/// A layer with one page of `byte`s.
fn page(layers: &Layers, number: u64, byte: u8) -> Layer {
    let mut layer = layers.create(SIZE).unwrap();
    layer.write(number * 4096, &[byte; 4096]).unwrap();
    layer.finish().unwrap()
}

fn content(layers: &Layers, stack: &Stack) -> Vec<u8> {
    let mut bytes = vec![1; usize::try_from(stack.size).unwrap()];
    let image = Images::new(layers.dir()).open(&stack.record().layers).unwrap();
    image.read(0, &mut bytes).unwrap();
    bytes
}

fn files(layers: &Layers) -> usize {
    fs::read_dir(layers.dir()).unwrap().count()
}

fn eventually(mut condition: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn a_sweep_deletes_only_layers_without_a_handle() {
    let (dir, first_run) = folder();
    let [kept, lost] = [1, 2].map(|byte| page(&first_run, 0, byte).id());
    fs::write(dir.path().join("notes"), "not a layer").unwrap();

    let layers = Layers::open(dir.path()).unwrap();
    let _handle = layers.get(kept).unwrap();
    layers.sweep().unwrap();
    assert!(matches!(layers.get(lost), Err(Error::Missing(id)) if id == lost));
    assert_eq!(files(&layers), 2);
}

#[test]
fn a_layer_goes_with_its_last_handle() {
    let (_dir, layers) = folder();
    layers.sweep().unwrap();
    let [held, dropped] = [1, 2].map(|byte| page(&layers, 0, byte));
    let second = layers.get(held.id()).unwrap();
    drop((held, dropped));
    eventually(|| files(&layers) == 1);
    assert!(second.id().path_in(layers.dir()).exists());
    drop(second);
    eventually(|| files(&layers) == 0);
}

#[test]
fn an_unfinished_layer_leaves_no_file() {
    let (_dir, layers) = folder();
    let mut layer = layers.create(SIZE).unwrap();
    layer.write(8192, &[1; 4096]).unwrap();
    assert!(layer.write(0, &[1; 4096]).unwrap_err().to_string().contains("ascending"));
    drop(layer);
    assert_eq!(files(&layers), 0);
}

#[test]
fn an_import_keeps_the_content_and_stores_no_holes() {
    let (dir, layers) = folder();
    let path = dir.path().join("raw");
    let raw = File::create(&path).unwrap();
    raw.write_all_at(&vec![7; 300_000], 5000).unwrap();
    raw.write_all_at(&[9; 512], 16 << 20).unwrap();
    let stack = layers.import(&path).unwrap();
    assert!(content(&layers, &stack) == fs::read(&path).unwrap());
    assert!(stack.stored_bytes() < 400_000);
}

#[test]
fn stacks_share_their_open_layers_and_indexes() {
    let (_dir, layers) = folder();
    let ids = [1, 2].map(|byte| page(&layers, 0, byte).id());
    let images = Images::new(layers.dir());
    let (parent, child) = (images.open(&ids[..1]).unwrap(), images.open(&ids).unwrap());
    assert!(std::sync::Arc::ptr_eq(&child, &images.open(&ids).unwrap()));
    assert!(std::sync::Arc::ptr_eq(&parent.layers()[0], &child.layers()[0]));
}

#[test]
fn a_growing_stack_stays_within_the_limit_and_keeps_its_content_and_its_shared_layers() {
    let (_dir, layers) = folder();
    layers.sweep().unwrap();
    let template = Stack { layers: (0..30).map(|n| page(&layers, n, 200)).collect(), size: SIZE };
    template.mark_shared();
    let mut expected = content(&layers, &template);
    let mut stack = template.clone();
    for step in 0..300_u16 {
        // Some pages are zeros, which must go on hiding the template's.
        let (number, byte) = (usize::from(step * 7 % 100), u8::try_from(step % 5).unwrap());
        expected[number * 4096..][..4096].fill(byte);
        stack = layers.compacted(&stack.with(page(&layers, number as u64, byte)));
        assert!(stack.layers.len() < 255);
    }
    eventually(|| {
        stack = layers.compacted(&stack);
        stack.layers.len() < 30 + 24
    });
    assert!(content(&layers, &stack) == expected);
    drop(stack);
    eventually(|| files(&layers) == template.layers.len());
}

#[test]
fn layers_are_not_merged_while_two_guests_run_on_them() {
    let (_dir, layers) = folder();
    let mut stack = Stack { layers: (0..10).map(|n| page(&layers, n, 1)).collect(), size: SIZE };
    let inherited = stack.record().layers;
    let [_own, cousins] = [(); 2].map(|()| crate::MappedStack::from(stack.clone()));
    let grow_and_merge = |stack: &mut Stack| {
        stack.layers.extend((10..40).map(|n| page(&layers, n, 2)));
        eventually(|| {
            *stack = layers.compacted(stack);
            stack.layers.len() < 24
        });
    };
    grow_and_merge(&mut stack);
    assert!(stack.record().layers.starts_with(&inherited));
    drop(cousins);
    grow_and_merge(&mut stack);
    assert!(!stack.record().layers.starts_with(&inherited));
}

#[test]
fn a_merge_takes_layers_of_like_size_and_spares_large_and_shared_ones() {
    let sizes = |parts: &[(usize, u64)]| -> Vec<u64> {
        parts.iter().flat_map(|&(count, size)| vec![size; count]).collect()
    };
    assert_eq!(plan(&sizes(&[(23, 1)]), 0), None);
    assert_eq!(plan(&sizes(&[(1, 1000), (30, 1)]), 0), Some(1..31));
    assert_eq!(plan(&sizes(&[(40, 1), (10, 1)]), 40), None);
    assert_eq!(plan(&sizes(&[(40, 1), (30, 1)]), 40), Some(40..70));
    assert_eq!(plan(&sizes(&[(176, 9), (24, 1)]), 200), Some(176..200));
}
