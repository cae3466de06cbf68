/* Uses headrace.h, as C and as C++. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "headrace.h"

#define REQUIRE(condition) \
	if (!(condition)) fprintf(stderr, "line %d: %s\n", __LINE__, #condition), exit(1)
#define OK(call) REQUIRE(code(call) == 0)

static int code(headrace_error *error) {
	if (!error) return 0;
	int found = error->code;
	fprintf(stderr, "%s\n", error->message);
	headrace_free(error);
	return found;
}

static headrace_result finish(headrace_handle op) {
	headrace_result result;
	OK(headrace_wait(op, -1, &result));
	headrace_finish(op, &result);
	return result;
}

/* Copies a string out of an object's description. */
static void field(headrace_handle object, const char *key, char value[64]) {
	char *json;
	OK(headrace_describe(object, &json));
	REQUIRE(sscanf(strstr(json, key) + strlen(key), "\":\"%63[^\"]", value) == 1);
	headrace_free(json);
}

static const char *const listening[] = {"listen=127.0.0.1:0", NULL};

static void transfer(void) {
	char theirs[] = "0123456789", ours[] = "----------", address[64], token[64];
	headrace_handle owner, engine, source, local, exported, op;
	headrace_memory memory = {(uintptr_t)theirs, 10, 0, 0};
	OK(headrace_engine_new(listening, &owner));
	OK(headrace_register(owner, &memory, &source));
	OK(headrace_export(source, 0, 0, HEADRACE_READ | HEADRACE_WRITE, 0, &exported));
	field(owner, "address", address);
	field(exported, "token", token);

	OK(headrace_engine_new(NULL, &engine));
	memory.address = (uintptr_t)ours;
	OK(headrace_register(engine, &memory, &local));
	OK(headrace_connect(engine, address, 0, &op));
	OK(headrace_attach(finish(op).object, token, &op));
	headrace_handle remote = finish(op).object;
	headrace_span spans[] = {{0, 7, 3}, {5, 0, 2}};
	headrace_batch batch = {spans, 2, NULL, 0, 0, HEADRACE_TCP, false, false};
	OK(headrace_read(remote, local, &batch, &op));
	headrace_result result = finish(op);
	REQUIRE(result.bytes == 5 && result.transport == HEADRACE_TCP && strcmp(ours, "789--01---") == 0);

	headrace_handle waiting;
	OK(headrace_notification(exported, &waiting));
	OK(headrace_wait(waiting, 0.01, &result));
	REQUIRE(!result.done);
	batch.notification = "hi", batch.notification_size = 2, batch.via = HEADRACE_SHM;
	OK(headrace_write(remote, local, &batch, &op));
	REQUIRE(finish(op).transport == HEADRACE_SHM);
	OK(headrace_wait(waiting, -1, &result));
	REQUIRE(result.bytes == 2 && memcmp(result.data, "hi", 2) == 0);
	OK(headrace_close(waiting));

	batch.span_count = -1;
	REQUIRE(code(headrace_write(remote, local, &batch, &op)) == HEADRACE_INVALID);
	REQUIRE(code(headrace_attach(local, token, &op)) == HEADRACE_INVALID);
	OK(headrace_close(engine));
	REQUIRE(code(headrace_read_at(local, ours, 1, 0)) == HEADRACE_CLOSED);
	OK(headrace_close(local));
	OK(headrace_close(owner));
}

static void tensors(void) {
	int32_t weight[2][3] = {{1, 2, 3}, {4, 5, 6}}, column[2];
	int64_t shape[] = {2, 3};
	headrace_live_tensor live = {"weight", "I32", shape, 2, {(uintptr_t)weight, sizeof weight, 77, 0}, NULL};
	headrace_offer offer = {&live, 1, NULL, 0};
	headrace_handle op;
	char address[64];
	OK(headrace_publish(0, listening, &offer, NULL, 0, &op));
	headrace_handle publisher = finish(op).object;
	field(publisher, "address", address);

	headrace_open_options options;
	memset(&options, 0, sizeof options);
	OK(headrace_open(0, address, &options, &op));
	headrace_handle checkpoint = finish(op).object;
	int64_t last_column[] = {0, 2, /* and its shape: */ 2, 1};
	headrace_tensor_load load = {0, last_column, 2, {(uintptr_t)column, sizeof column, 0, 0}};
	OK(headrace_load(checkpoint, &load, 1, &op));
	REQUIRE(finish(op).wrote && column[0] == 3 && column[1] == 6);
	OK(headrace_close(checkpoint));
	OK(headrace_close(publisher));

	headrace_event event;
	headrace_end_events();
	REQUIRE(headrace_next_event(&event) && event.kind == HEADRACE_EVENT_RELEASED && event.cookie == 77);
	REQUIRE(!headrace_next_event(&event));
}

int main(void) {
	transfer();
	tensors();
	puts("ok");
}
