PROMPT_COMMAND=${PROMPT_COMMAND/". $BASH_SOURCE"/:}
[[ $PROMPT_COMMAND != : ]] || export -n PROMPT_COMMAND
__ortet_path=${ORTET_PATH-}
! shopt -q login_shell || . "${BASH_SOURCE%/*}/path.sh"
unset ORTET_PATH __ortet_path
