__ortet=${ORTET_LOGIN-} __ortet_path=${ORTET_PATH-} BASH_ENV=${ORTET_BASH_ENV-}
unset ORTET_LOGIN ORTET_PATH ORTET_BASH_ENV
[[ $BASH_ENV ]] || unset BASH_ENV
if [[ $__ortet == $PPID ]]; then
  [[ ! -r /etc/profile ]] || . /etc/profile
  if [[ -r ~/.bash_profile ]]; then . ~/.bash_profile
  elif [[ -r ~/.bash_login ]]; then . ~/.bash_login
  elif [[ -r ~/.profile ]]; then . ~/.profile
  fi
  case $PATH in
    "$__ortet_path") ;;
    /usr/local/bin:/usr/bin:/bin:/usr/local/games:/usr/games) PATH=${__ortet_path:-$PATH} ;;
    *) . "${BASH_SOURCE%/*}/path.sh" ;;
  esac
fi
unset __ortet __ortet_path
[[ ! -r ${BASH_ENV-} ]] || . "$BASH_ENV"
