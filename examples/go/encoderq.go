// A producer for encoderq's native protocol. docs/protocol.md has the fields.

package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"time"

	"github.com/gomodule/redigo/redis"
	"github.com/vmihailenco/msgpack/v5"
)

// Reply is a worker's answer to an embed request.
type Reply struct {
	Status string `msgpack:"status"`
	Error  struct {
		Message string `msgpack:"message"`
	} `msgpack:"error"`
	Result struct {
		Vectors struct {
			Shape [2]int `msgpack:"shape"`
			Data  []byte `msgpack:"data"`
		} `msgpack:"vectors"`
	} `msgpack:"result"`
}

// Vectors gives one vector for each text, or why there are none.
func (reply Reply) Vectors() ([][]float32, error) {
	if reply.Status != "ok" {
		return nil, fmt.Errorf("%s: %s", reply.Status, reply.Error.Message)
	}
	tensor := reply.Result.Vectors
	data, vectors := bytes.NewReader(tensor.Data), make([][]float32, tensor.Shape[0])
	for row := range vectors {
		vectors[row] = make([]float32, tensor.Shape[1])
		if err := binary.Read(data, binary.LittleEndian, vectors[row]); err != nil {
			return nil, err
		}
	}
	return vectors, nil
}

// Producer may be shared by goroutines.
type Producer struct {
	pool   *redis.Pool
	stream string
}

// NewProducer sends to a model's live lane.
func NewProducer(url, model string) *Producer {
	dial := func() (redis.Conn, error) {
		return redis.DialURL(url, redis.DialReadTimeout(10*time.Second))
	}
	return &Producer{&redis.Pool{MaxIdle: 16, Dial: dial}, "encoderq:requests:" + model + ":live"}
}

// Submit enqueues texts and gives the request's id. The context's deadline is the request's.
func (producer *Producer) Submit(ctx context.Context, texts []string) (string, error) {
	var random [16]byte
	if _, err := rand.Read(random[:]); err != nil {
		return "", err
	}
	id := hex.EncodeToString(random[:])
	request := map[string]any{"id": id, "task": "embed", "texts": texts}
	if deadline, ok := ctx.Deadline(); ok {
		left := time.Until(deadline).Milliseconds()
		if left < 1 {
			return "", context.DeadlineExceeded
		}
		request["allotted_ms"] = left
	}
	packed, err := msgpack.Marshal(request)
	if err == nil {
		_, err = producer.do("XADD", producer.stream, "*", "request", packed)
	}
	return id, err
}

// Wait gives the reply. If the context ends first, it says so in the reply's status. A worker
// does that only when it reaches the request, which may be too late for the caller.
func (producer *Producer) Wait(ctx context.Context, id string) (reply Reply, err error) {
	type outcome struct {
		popped [][]byte
		err    error
	}
	done := make(chan outcome, 1)
	go func() {
		for ctx.Err() == nil {
			popped, err := redis.ByteSlices(producer.do("BLPOP", "encoderq:replies:"+id, 2))
			if !errors.Is(err, redis.ErrNil) {
				done <- outcome{popped, err}
				return
			}
		}
	}()
	select {
	case got := <-done:
		if err = got.err; err == nil {
			err = msgpack.Unmarshal(got.popped[1], &reply)
		}
		return reply, err
	case <-ctx.Done():
		if errors.Is(ctx.Err(), context.DeadlineExceeded) {
			return Reply{Status: "timed_out"}, nil
		}
		return Reply{Status: "cancelled"}, producer.Cancel(id)
	}
}

// Cancel ends a request, unless it has ended already.
func (producer *Producer) Cancel(id string) error {
	_, err := producer.do("XADD", "encoderq:cancels", "*", "id", id)
	return err
}

func (producer *Producer) do(command string, arguments ...any) (any, error) {
	connection := producer.pool.Get()
	defer connection.Close()
	return connection.Do(command, arguments...)
}
