# Writers move money between accounts at once, while a reader checks that none is ever missing.
transfers=$([ "$SIZE" = short ] && echo 60 || echo 500)
rows=$((transfers * 60))
sql() { sqlite3 -bail -cmd '.timeout 600000' "$@"; }

writer() {
    for ((n = 1; n <= transfers; n++)); do
        echo "begin immediate;
            update account set balance = balance - $n where id = $((n * $2 % 100));
            update account set balance = balance + $n where id = $(((n * 7 + $2) % 100));
            insert into log values ($2, $n, sha3($n * $2));
            commit;"
    done | sql "$1"
}
reader() {
    for ((n = 0; n < transfers; n++)); do echo 'select sum(balance) from account;'; done |
        sql "$1" | uniq -c
}

# The order of the commits shapes these files, so their rows are compared and not their bytes.
for journal in wal delete; do
    bank=/tmp/$journal.db
    check "$journal.create" sql "$bank" "pragma journal_mode = $journal;
        create table account (id integer primary key, balance);
        create table log (writer, n, hash, primary key (writer, n));
        insert into account select value, 1000 from generate_series(0, 99);"
    for number in 1 2 3; do
        check "$journal.writer$number" writer "$bank" $number >/tmp/writer$number &
    done
    check "$journal.reader" reader "$bank"
    wait
    cat /tmp/writer?
    check "$journal.integrity" sql "$bank" 'pragma integrity_check; select count(*) from log'
    sql "$bank" 'select * from account; select writer, n, hex(hash) from log order by 1, 2' >$journal.rows
done

check bulk sql bulk.db "pragma mmap_size = 100000000; pragma cache_size = 50;
    create table t as select value as n, hex(sha3(value)) as text from generate_series(1, $rows);
    create index by_text on t (text);
    delete from t where n % 3 = 0;
    vacuum;
    select count(*), sum(n), min(text), total(sqrt(n)) from t;
    pragma integrity_check;"
