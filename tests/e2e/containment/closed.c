// Fills a loopback connection, and closes the writing end. Once /go exists, it reads to the end and
// writes to /read whether all has come.
#include <netinet/in.h>
#include <stdio.h>
#include <unistd.h>

static char data[1 << 16];

int main(void) {
    struct sockaddr_in place = {AF_INET, htons(7000), {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), writer = socket(AF_INET, SOCK_STREAM, 0);
    if (bind(listener, (void *)&place, sizeof place) || listen(listener, 1)) return 1;
    if (connect(writer, (void *)&place, sizeof place)) return 2;
    long reader = accept(listener, 0, 0), left = 0, count;
    while ((count = send(writer, data, sizeof data, MSG_DONTWAIT)) > 0) left += count;
    close(writer);
    fclose(fopen("/closed", "w"));
    while (access("/go", F_OK)) usleep(10000);
    while ((count = read(reader, data, sizeof data)) > 0) left -= count;
    fprintf(fopen("/read", "w"), "%ld %ld\n", left, count);
}
