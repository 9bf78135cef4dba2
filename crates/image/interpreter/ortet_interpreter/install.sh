#!/bin/sh
# The last step of the template's build.
set -eu
here=$(dirname "$0")

# Cells and commands get a Python of their own, which also sees Debian's packages. pip cannot
# replace a package of Debian's, but here it can put a newer one in front of it.
/usr/bin/python3 -m venv --system-site-packages --without-pip --without-scm-ignore-files /usr/local
printf '#!/bin/sh\nexec /usr/local/bin/python -m pip "$@"\n' >/usr/local/bin/pip
chmod 0755 /usr/local/bin/pip
ln -sf pip /usr/local/bin/pip3
chmod -R a+rwX /usr/local

install -m 0755 "$here/start.sh" /usr/sbin/code-interpreter
# A template that is built from this one may have another user.
echo 'ALL ALL=(root) NOPASSWD: /usr/sbin/code-interpreter ""' >/etc/sudoers.d/code-interpreter
chmod 0440 /etc/sudoers.d/code-interpreter
/usr/bin/python3 -m compileall -q "$here"

mkdir -p /root/.config/matplotlib
echo 'font.family: sans-serif, WenQuanYi Micro Hei' >/root/.config/matplotlib/matplotlibrc
# This makes the list of fonts, which each sandbox's first chart would otherwise wait for.
/usr/local/bin/python -c 'import matplotlib.font_manager'
