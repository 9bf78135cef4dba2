# Builds zlib's example programs, and runs them. The objects and programs are compared too.
cp /usr/src/zlib-examples/*.[ch] .
programs=(enough example fitblk gun minigzip zpipe)
check make make --silent --jobs=2 CC=gcc CFLAGS='-O2 -w' LDLIBS=-lz "${programs[@]}"

text=/usr/lib/python3.11/test/test_socket.py
round_trip() { $1 <$text | tee "$3" | $2 | cksum; }
check enough ./enough 60 7 11
check example ./example
check zpipe round_trip ./zpipe './zpipe -d' text.z
check gun round_trip './minigzip -9' ./gun text.gz
