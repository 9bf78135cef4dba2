# Read by bash before a command's text, or before a terminal's first prompt.
if [[ $- == *i* ]]; then
  PROMPT_COMMAND=${PROMPT_COMMAND/". ${BASH_SOURCE[0]}"/:}
  [[ $PROMPT_COMMAND != : ]] || export -n PROMPT_COMMAND
else
  BASH_ENV=${ORTET_BASH_ENV-}
  [[ ${ORTET_BASH_ENV+set} ]] || unset BASH_ENV
  unset ORTET_BASH_ENV
fi
__ortet_path=${ORTET_PATH-} __ortet_login=${ORTET_LOGIN-}
unset ORTET_PATH ORTET_LOGIN

# Another shell may have been given these variables from /proc. Its parent is not the agent.
if [[ $__ortet_login == "$PPID" ]]; then
  # What a login shell reads. A real one would also read .bash_logout at `exit`, which can print
  # and, under `set -e`, replace the exit code.
  if [[ $- != *i* ]]; then
    [[ ! -r /etc/profile ]] || . /etc/profile
    if [[ -r ~/.bash_profile ]]; then . ~/.bash_profile
    elif [[ -r ~/.bash_login ]]; then . ~/.bash_login
    elif [[ -r ~/.profile ]]; then . ~/.profile
    fi
  fi
  # Some profiles reset PATH. The sandbox's PATH takes the place of the stock folders, and what the
  # profile added around them stays.
  if [[ $__ortet_path && $PATH != "$__ortet_path" ]]; then
    __rest=:$PATH: __before= __after= __seen=
    __rest=${__rest/":$__ortet_path:"/:/bin:}
    while [[ $__rest ]]; do
      __folder=${__rest%%:*} __rest=${__rest#*:}
      case $__folder in
        '') ;;
        /bin | /sbin | /usr/bin | /usr/sbin | /usr/games | /usr/local/bin | /usr/local/sbin | /usr/local/games) __seen=1 ;;
        *) if [[ $__seen ]]; then __after+=:$__folder; else __before+=$__folder:; fi ;;
      esac
    done
    PATH=$__before$__ortet_path$__after
    unset __rest __before __after __seen __folder
  fi
fi
unset __ortet_path __ortet_login
[[ $- == *i* || ! -r ${BASH_ENV-} ]] || . "$BASH_ENV"
