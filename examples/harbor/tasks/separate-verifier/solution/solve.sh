#!/bin/bash
set -eu
[ ! -e /tests ]
printf '#!/bin/sh\necho 42\n' > answer
chmod +x answer
echo easy > notes
