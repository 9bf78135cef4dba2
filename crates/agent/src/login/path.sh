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
