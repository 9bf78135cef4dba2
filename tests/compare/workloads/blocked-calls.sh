# Programs that sit in one system call from start to end, so that every capture finds them there.
# None has a signal handler, so on Linux nothing cuts such a call short.

# The readers start when the gate's only writer has ended.
mkfifo /tmp/gate
exec 3<>/tmp/gate 4</tmp/gate
behind_gate() { read -r -u 4; cksum; }

python_print() { python3 -S -u -c 'print("x" * 999999)' | behind_gate; }
perl_syswrite() { perl -e 'print STDERR syswrite(STDOUT, "x" x 1e6)' 2>written | behind_gate; }
dd_block() { dd if=/dev/zero bs=1M count=1 status=none | behind_gate; }
perl_epoll_wait() {
    perl -e '($epoll, $event) = (syscall(291, 0), pack("LQ", 1, 0));
        syscall(233, $epoll, 1, 4, $event) == 0 or die $!;
        $ready = syscall(232, $epoll, $event, 1, -1); print $ready < 0 ? $! : $ready'
}
perl_semop() {
    perl -e '$set = semget(0, 1, 0600);
        if (!fork) { open GATE, "<&=4"; <GATE>; semop($set, pack("s3", 0, 1, 0)); exit }
        print semop($set, pack("s3", 0, -1, 0)) ? "taken" : $!; wait'
}
perl_recv_all() {
    perl -e 'socketpair(A, B, 1, 1, 0); syswrite(B, "before");
        if (!fork) { open GATE, "<&=4"; <GATE>; syswrite(B, " after"); exit }
        recv(A, $got, 12, 256); print $got; wait'
}
tests=(python_print perl_syswrite dd_block perl_epoll_wait perl_semop perl_recv_all)
for test in "${tests[@]}"; do
    (exec 3>&-; check "$test" "$test" >"/tmp/$test") &
done

# Meanwhile, transfers that are large and under way.
dd_file() { dd if=/dev/urandom of=/tmp/random bs=8M count=2 status=none && stat -c %s /tmp/random; }
python_lines() { python3 -S -u -c 'for n in range(20): print(str(n) * 300000)' | gzip -1 | cksum; }
for round in 1 2; do
    check "dd_file.$round" dd_file
    check "python_lines.$round" python_lines
    sleep 1
done
exec 3>&-
wait
cd /tmp && cat "${tests[@]}"

# The same for the command's own output.
python3 -S -u -c 'print("own_output", "x" * 299999, sep="\t")'
