// Embeds, misses a deadline and cancels.
package main

import (
	"context"
	"fmt"
	"log"
	"os"
	"strings"
	"time"
)

func main() {
	url := os.Getenv("ENCODERQ_REDIS")
	if url == "" {
		url = "redis://localhost:6379/0"
	}
	producer := NewProducer(url, "all-MiniLM-L6-v2")

	texts := []string{"My internet is down", "The router has no connection"}
	vectors := must(embedWithin(30*time.Second, producer, texts).Vectors())
	var cosine float32
	for n, value := range vectors[0] {
		cosine += value * vectors[1][n]
	}
	fmt.Printf("embed: %d dimensions, cosine %.4f\n", len(vectors[0]), cosine)

	tooMuch := make([]string, 4000)
	for n := range tooMuch {
		tooMuch[n] = strings.Repeat("far more work than fits in the budget ", 30)
	}
	fmt.Println("deadline:", embedWithin(50*time.Millisecond, producer, tooMuch).Status)

	id := must(producer.Submit(context.Background(), tooMuch))
	if err := producer.Cancel(id); err != nil {
		log.Fatal(err)
	}
	fmt.Println("cancel:", must(producer.Wait(context.Background(), id)).Status)
}

func embedWithin(budget time.Duration, producer *Producer, texts []string) Reply {
	ctx, release := context.WithTimeout(context.Background(), budget)
	defer release()
	return must(producer.Wait(ctx, must(producer.Submit(ctx, texts))))
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}
