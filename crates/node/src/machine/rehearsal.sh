# Takes the paths through bash that a profile takes, so that an emulator has translated them by the
# first command. It runs none of the image's profiles, since they could change something.
profile() {
  a=${HOME-} b=${ORTET_UNSET:-$PATH}
  unset a b
  if [[ $$ == "$PPID" || ! -r ~/.profile ]] && [ "${PS1-}" ]; then :; fi
  if [ "$(id -u)" -eq 0 ]; then PATH="/usr/bin:$PATH"; fi
  export PATH
  case $PATH in "$HOME") ;; /usr/bin:*) PATH=${PATH:-$HOME} ;; esac
  if [[ -r ~/.ortet-absent ]]; then :; elif [[ -r /etc/profile ]]; then :; else :; fi
  if [ -d /etc/profile.d ] && [ -n "$BASH_VERSION" ]; then
    for file in /etc/profile.d/*.sh; do [ -r "$file" ] && [ -f "$HOME/.bashrc" ]; done
  fi
}
profile
[[ ! -r /dev/.ortet/command.sh ]] || . /dev/.ortet/command.sh
. <(echo 'case $- in *i*) ;; "$PATH") ;; *) return ;; esac')
true
