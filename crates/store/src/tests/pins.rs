//! What pins cost, and what they keep.

use super::fleet::{Member, backdate, two_nodes};
use super::*;
use crate::ledger::Need;
use crate::{Digest, Kind, StackRecord};

/// Makes the node need this many blobs, and pins them.
fn hold(node: &Member, count: u32) -> Vec<Need> {
    let needs = (0..count).map(|n| node.layers.ledger.need(Digest::of(n.to_le_bytes()))).collect();
    node.repository.refresh().unwrap();
    needs
}

#[test]
fn a_publish_and_a_read_write_one_small_page_however_much_the_node_holds() {
    let requests = [10, 3000].map(|count| {
        let (shared, a, b) = two_nodes();
        b.put("theirs", &[1; 4096]);
        let _held = hold(&a, count);
        let requests = a.bucket.requests(|| {
            a.put("ours", &[2; 4096]);
            a.get("theirs").unwrap();
        });
        let pages = requests.iter().filter_map(|request| request.strip_prefix("put nodes/"));
        let sizes =
            pages.map(|page| shared.path().join("nodes").join(page).metadata().unwrap().len());
        assert_eq!(sizes.map(|size| size < 10_000).collect::<Vec<_>>(), [true; 2]);
        requests.len()
    });
    assert_eq!(requests[0], requests[1]);
}

#[test]
fn a_restart_lists_no_layers_and_looks_only_for_those_that_it_publishes() {
    let (_shared, a, _) = two_nodes();
    let stacks = [1, 2, 3].map(|byte| a.stack(&Stack::default(), &[byte; 4096]));
    a.repository.publish(&stacks).unwrap();

    let a = Member::in_folder(&a.config, "a", a.dir);
    let stacks = stacks.each_ref().map(|stack| a.layers.load(&stack.record()).unwrap());
    let requests = a.bucket.requests(|| {
        a.repository.refresh().unwrap();
        a.repository.publish(&stacks[..1]).unwrap();
        a.repository.publish(&stacks[..1]).unwrap();
    });
    let count = |start| requests.iter().filter(|request| request.starts_with(start)).count();
    assert_eq!(["list layers", "size layers/", "put nodes/"].map(count), [0, 1, 0], "{requests:?}");
}

#[test]
fn pins_on_later_pages_hold_while_any_page_is_fresh_and_go_after_a_restart() {
    let (shared, a, b) = two_nodes();
    let _held = hold(&a, 300);
    let stack = a.stack(&Stack::default(), &[1; 4096]);
    a.repository.publish(std::slice::from_ref(&stack)).unwrap();
    let (nodes, garbage) = (shared.path().join("nodes"), || b.repository.collect(true, true));
    let first_page = fs::read(nodes.join("a")).unwrap();
    backdate(&nodes);
    assert_eq!(garbage().unwrap().layers, 1);
    fs::write(nodes.join("a"), first_page).unwrap();
    assert_eq!(garbage().unwrap().layers, 0);

    let a = Member::new(&a.config, "a");
    a.repository.refresh().unwrap();
    assert_eq!(garbage().unwrap().layers, 1);
    a.repository.leave().unwrap();
    assert_eq!(fs::read_dir(nodes).unwrap().count(), 1, "only b's page is left");
}

#[test]
fn a_file_is_not_evicted_if_its_blob_was_collected_while_the_node_was_away() {
    let (_shared, a, b) = two_nodes();
    let stacks = [1, 2].map(|byte| a.stack(&Stack::default(), &[byte; 4096]));
    a.repository.publish(&stacks).unwrap();
    a.try_put(Kind::Template, "t", &stacks[1]).unwrap();
    a.repository.leave().unwrap();
    assert_eq!(b.repository.collect(false, true).unwrap().layers, 1);

    let a = Member::in_folder(&a.config, "a", a.dir);
    let stacks = stacks.each_ref().map(|stack| a.layers.load(&stack.record()).unwrap());
    assert_eq!(a.bucket.requests(|| a.repository.evict_local_copies(u64::MAX).unwrap()), [""; 0]);
    a.repository.refresh().unwrap();
    let has_file = |stack: &Stack| a.layers.images.has_file(stack.layers[0].id());
    assert_eq!(stacks.each_ref().map(has_file), [true, false]);
    assert_eq!(stacks.each_ref().map(|stack| a.read(stack)), [[1; 4096], [2; 4096]]);
}

#[test]
fn a_publish_evicts_the_files_beyond_the_limit() {
    let (_shared, a, _) = two_nodes();
    let mut config = a.config.clone();
    config.snapshot.keep_local_gb = 2.5 / 1024.0;
    let node = Member::new(&config, "c");
    let stacks = [1, 2, 3, 4].map(|byte| node.stack(&Stack::default(), &vec![byte; 1 << 20]));
    for (stack, expected) in stacks.iter().zip([4, 4, 3, 2]) {
        node.repository.publish(std::slice::from_ref(stack)).unwrap();
        let files = stacks.iter().filter(|it| node.layers.images.has_file(it.layers[0].id()));
        assert_eq!(files.count(), expected);
    }
}

#[test]
fn a_peek_is_one_request_and_keeps_no_layer() {
    let (_shared, a, b) = two_nodes();
    let stack = a.stack(&Stack::default(), &[1; 4096]);
    a.try_put(Kind::Template, "t", &stack).unwrap();
    b.repository.refresh().unwrap();
    let requests = b.bucket.requests(|| {
        let record = b.repository.peek::<StackRecord>(Kind::Template, "t").unwrap().unwrap();
        assert_eq!(record.layer_sizes, [(record.body.layers[0], stack.stored_bytes())].into());
        b.repository.refresh().unwrap();
    });
    assert_eq!((requests, files(&b.layers)), (vec!["get records/templates/t".into()], 0));
}
