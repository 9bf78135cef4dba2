# A history made of Python's own source is merged, packed, cloned and verified.
export GIT_{AUTHOR,COMMITTER}_{NAME=user,EMAIL=user@example.test,DATE='2020-01-01T00:00:00Z'}

# The index holds inodes and times, so .git is kept apart. Its content is compared through git.
check init git init --quiet --initial-branch=main --separate-git-dir=/tmp/git repository
cd repository || exit
commit() { git add --all && git commit --quiet --message="$1" && git rev-parse HEAD; }
for package in asyncio email json logging unittest xml; do
    cp -r /usr/lib/python3.11/$package .
    find $package -name __pycache__ -prune -exec rm -r {} +
    check "commit.$package" commit "Add $package"
done
for word in self return import; do
    git checkout --quiet -b $word main
    git grep -lw $word -- email json logging | xargs sed -i "0,/\b$word\b/s//${word^^}/"
    check "branch.$word" commit "Change $word"
done
git checkout --quiet main
check merge git merge --quiet --no-edit --no-ff self
check rebase git rebase --quiet -X theirs main return
check cherry-pick git cherry-pick -X theirs import
digest() { git "$@" | cksum; }
check log digest log --all --patch --stat
check blame digest blame logging/__init__.py
check grep digest grep --threads=4 -nE 'def [a-z_]+\('
check gc git gc --quiet --aggressive
check clone git clone --quiet --no-local --separate-git-dir=/tmp/clone . ../clone
check fsck git -C ../clone fsck --full --strict
check archive digest archive --format=tar.gz HEAD
check status git status --short
