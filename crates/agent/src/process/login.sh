# Read by a command's login shell after its profile files, some of which reset PATH. It puts the
# sandbox's PATH in the place of the stock folders, and keeps what the profile added around them.
if shopt -q login_shell && [[ ${ORTET_PATH+set} && $PATH != "$ORTET_PATH" ]]; then
  __rest=:$PATH: __before= __after= __seen=
  __rest=${__rest/":$ORTET_PATH:"/:/bin:}
  while [[ $__rest ]]; do
    __folder=${__rest%%:*} __rest=${__rest#*:}
    case $__folder in
      '') ;;
      /bin | /sbin | /usr/bin | /usr/sbin | /usr/games | /usr/local/bin | /usr/local/sbin | /usr/local/games) __seen=1 ;;
      *) if [[ $__seen ]]; then __after+=:$__folder; else __before+=$__folder:; fi ;;
    esac
  done
  PATH=$__before$ORTET_PATH$__after
  unset __rest __before __after __seen __folder
fi
unset ORTET_PATH
if [[ $- == *i* ]]; then
  PROMPT_COMMAND=${PROMPT_COMMAND/". ${BASH_SOURCE[0]}"/:}
  [[ $PROMPT_COMMAND != : ]] || export -n PROMPT_COMMAND
elif [[ ${ORTET_BASH_ENV+set} ]]; then
  BASH_ENV=$ORTET_BASH_ENV
  unset ORTET_BASH_ENV
  [[ ! -r $BASH_ENV ]] || . "$BASH_ENV"
else
  unset BASH_ENV
fi
