#!/bin/bash
# One step of a coding task: episode STEP REPOSITORY [ARGUMENT]. A colour conversion has a bug.
set -eu
export PATH=/usr/local/bin:/usr/bin:/bin HOME=/nonexistent
step=$1 repository=$2 argument=${3-}

git() { command git -c user.name=agent -c user.email=agent@example.com "$@"; }
verdict() {
    if PYTHONPATH=lib python3 -m unittest -q test_lib 2>/dev/null; then echo pass; else echo fail; fi
}
prepare() {
    library=$(python3 -c 'import os; print(os.path.dirname(os.__file__))')
    mkdir -p "$repository/lib"
    cd "$repository"
    cp -r "$library"/{email,asyncio,json,http,xml,logging,colorsys.py} lib
    sed -i 's|^ONE_THIRD = .*|ONE_THIRD = 1.0/9.0|' lib/colorsys.py
    # Python takes its cache for current after an edit of the same size in the same second.
    touch -d yesterday lib/colorsys.py
    echo __pycache__ >.gitignore
    cat >test_lib.py <<'PYTHON'
import asyncio, colorsys, email, json, unittest
from xml.dom import minidom

class Library(unittest.TestCase):
    def test_green(self):
        for got, expected in zip(colorsys.hls_to_rgb(1 / 3, 0.5, 1), (0, 1, 0)):
            self.assertAlmostEqual(got, expected)
        self.assertAlmostEqual(colorsys.hls_to_rgb(1 / 4, 0.5, 1)[0], 0.5)
    def test_mail(self):
        self.assertEqual(email.message_from_string("Subject: hi\n\nbody")["subject"], "hi")
    def test_json(self):
        numbers = list(range(10_000))
        self.assertEqual(json.loads(json.dumps(numbers, indent=1)), numbers)
    def test_xml(self):
        self.assertEqual(len(minidom.parseString("<a>" + "<b/>" * 1000 + "</a>").firstChild.childNodes), 1000)
    def test_tasks(self):
        self.assertEqual(asyncio.run(asyncio.sleep(0, "done")), "done")
PYTHON
    verdict
    git init -q
    git add .
    git commit -qm 'Add the library'
}

case $step in
prepare) prepare; exit ;;
copy) cp -a "$argument" "$repository"; exit ;;
remove) rm -r "$repository"; exit ;;
esac
cd "$repository"
case $step in
look) git status --short; git log --format=%s; git ls-files | wc -l ;;
test) verdict ;;
search) grep -rn --include='*.py' ONE_THIRD . ;;
read) cat lib/colorsys.py test_lib.py ;;
edit) sed -i "s|^ONE_THIRD = .*|ONE_THIRD = 1.0/$argument.0|" lib/colorsys.py ;;
review) git diff ;;
commit) git commit -qam 'Mend the hue'; git log --format=%s ;;
*) echo "no step $step" >&2; exit 2 ;;
esac
